"""The keys of `update`."""

from dataclasses import dataclass
from typing import Any

from dist_rec.config.data import ReadOptions
from dist_rec.config.devices import DeviceOptions
from dist_rec.config.options import mapping, option


@dataclass
class UpdateConfig(ReadOptions, DeviceOptions):
    run: str | None = option(None, "a RUN of train or tune, or its model/ folder")
    data: str | None = option(None, "the new rows: a file, folder or glob like those that it was trained on")
    items: str | None = option(
        None, "new or changed entries of the catalogue; for articles, the new articles"
    )
    profiles: str | None = option(None, "new or changed profiles of users")
    item_columns: dict[str, Any] = mapping("the headers or positions in items=, if they have changed")
    profile_columns: dict[str, Any] = mapping("the headers or positions in profiles=, if they have changed")
    remove_users: str | None = option(None, "a file of user_id: they are erased from every copy, for good")
    remove_items: str | None = option(None, "a file of item_id: they lose their rows and leave every list")
    readmit_users: str | None = option(None, "a file of erased user_id, whose new rows are read again")
    readmit_items: str | None = option(None, "a file of removed item_id, which may be listed again")
    date_format: str | None = option(None, "format of the times from now on, if it has changed")
    events: dict[Any, Any] = mapping("the weights of event types that are new, as {refund:-1}")
    positive_above: float | None = option(
        None, "threshold of the ratings, if the earlier rows had no ratings"
    )
    epochs: int | None = option(
        None, "passes over the users with new rows; null is 2, 0 trains nothing", at_least=0
    )
    lr: float | None = option(None, "Adam's learning rate; null is a fifth of the run's", above=0)
    workers: int | None = option(
        None, "training processes; null is 1, or on a cluster as many as sharded the model", at_least=1
    )
    restarts: int = option(3, "times in an hour that lost workers are started again", at_least=0)
    force: bool = option(
        False, "take new rows that fail the checks, and publish a version that validates clearly worse"
    )
    keep: int | None = option(None, "versions to keep, the current one included; null is 3", at_least=1)
    version: str | None = option(
        None, "go back to this kept version, or to previous, and change nothing else"
    )
    discard_rows: bool = option(False, "give up the rows of the versions that were gone back from")
    prepared: str | None = option(None, "the model's prepared data, if it has moved since training")
