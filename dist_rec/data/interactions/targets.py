"""What counts as a hit when a list is scored, and what the list must not hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.config import ProtocolOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.baskets import holds_purchases
from dist_rec.data.interactions.cases import next_event_cases, next_events
from dist_rec.data.interactions.event_names import Action
from dist_rec.data.interactions.events import action_of, actions_by_code, event_key, is_verdict
from dist_rec.data.interactions.histories import HISTORY_COLUMNS, SPLITS, VALID, Histories
from dist_rec.data.interactions.row_columns import NEVER
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.headers import listed
from dist_rec.storage.schemas import DataSummary

ALL_EVENTS = "all"
# With fewer validation users, the score is too noisy to stop or to tune by.
ENOUGH_USERS = 50


@dataclass(frozen=True)
class Targets:
    """The protocol of a model's scores. The defaults count every liked item that is new to its user."""

    events: tuple[str, ...] = ()  # the names of those that are hits; with none, every liked row is one
    seen: str = "hide"  # `hide`, `keep` or `only`. It is also what `auto` means for the model's lists
    hide: str = "seen"  # what `seen=hide` leaves out
    event_by_event: bool = False  # whether each later event of a session is scored from those before it
    # These follow from the data.
    codes: tuple[int, ...] = ()  # of `events`
    actions: tuple[int, ...] = (0,)  # as `actions_by_code` gives them
    repeats: str = "strongest"  # the rule that adds up a user's rows of one item

    @classmethod
    def of(cls, data: Prepared, options: ProtocolOptions) -> "Targets":
        """Settle the keys for a training on `data`. Of the held-out rows it reads only the validation's."""
        if data.kind != "reviews":
            return cls()
        seen = "keep" if data.sizes.lists_repeats else "hide"
        targets = cls(seen=seen).overridden(options, data.manifest)
        if options.target is None:
            targets = replace(targets, events=_strongest_events(data, targets))
        event_by_event = data.sizes.anonymous and _has_next_events(data)
        targets = replace(targets, event_by_event=event_by_event).reading(data.manifest)
        if (options.target or options.seen != "auto") and data.scorable("valid"):
            blocks = data.shards("users").read(HISTORY_COLUMNS)
            if not any(len(targets.cases(block, "valid")) for block in blocks):
                raise DistRecError(
                    f"no validation row is a hit under target={','.join(targets.events) or ALL_EVENTS} "
                    f"seen={targets.seen}, so training cannot be judged; give other values, or leave them out"
                )
        return targets

    @classmethod
    def restored(cls, record: Mapping[str, Any], data: DataSummary) -> "Targets":
        targets = cls(tuple(record["events"]), record["seen"], event_by_event=record["event_by_event"])
        return targets.reading(data)

    def record(self) -> dict[str, Any]:
        """Return what metrics.json and a saved model hold. `hide` is left out, as no served list has it."""
        return {"events": list(self.events), "seen": self.seen, "event_by_event": self.event_by_event}

    def overridden(self, options: ProtocolOptions, data: DataSummary) -> "Targets":
        """Return these targets under the keys, of which `seen=auto` and `target=null` change nothing."""
        seen = self.seen if options.seen == "auto" else options.seen
        if options.hide == "train_positives":
            if options.seen not in ("auto", "hide"):
                raise DistRecError(f"hide=train_positives scores new items, so it cannot go with seen={seen}")
            seen = "hide"
        events = self.events if options.target is None else _named_events(options.target, data)
        return replace(self, events=events, seen=seen, hide=options.hide).reading(data)

    def reading(self, data: DataSummary) -> "Targets":
        """Return these targets for the rows of `data`, to which an update may have added kinds of event."""
        names = [event["name"] for event in data["events"]]
        return replace(
            self,
            codes=tuple(map(names.index, self.events)),
            actions=tuple(actions_by_code(data["events"], holds_purchases(data["headers"])).tolist()),
            repeats=data["options"]["repeats"],
        )

    def is_hit(self, users: Histories) -> np.ndarray:
        """Return which rows are liked, and of a target event."""
        return users.liked & np.isin(users.events, self.codes) if self.events else users.liked

    def hidden(self, users: Histories, split: str) -> Ragged:
        """Return the items that a list scored on `split` must not hold."""
        if self.hide == "train_positives":
            return users.through("train").positives
        return self.left_out(users, self.seen, split)

    def left_out(self, users: Histories, seen: str, split: str | None) -> Ragged:
        """Return what a list leaves out, by the rows before `split` or by all. `seen` is not `auto`.

        To take an item out of a cart or off a list is no verdict, so it holds only until the next session.
        """
        if seen == "hide":
            return users.before(split)
        if not users.liked.all():
            users = replace(users, liked=users.liked | self._lapsed_removals(users, split))
        return users.disliked(split)

    def _lapsed_removals(self, users: Histories, split: str | None) -> np.ndarray:
        actions = np.array(self.actions, np.int8)[users.events]
        is_removal = ~users.liked & ~is_verdict(~np.isnan(users.ratings), ~users.liked, actions)
        if not is_removal.any():
            return is_removal
        is_read = users.splits < (NEVER if split is None else SPLITS[split])
        latest = np.zeros(len(users), np.int32)
        np.maximum.at(latest, users.items.owners[is_read], users.sessions[is_read])
        return is_removal & (users.sessions < latest[users.items.owners])

    def wanted(self, users: Histories, split: str) -> Ragged:
        """Return the items that are hits in `split`, each once.

        An item that the user has returned or turned against by the end of the split is none.
        """
        hits = users.items.where(self.is_hit(users) & (users.splits == SPLITS[split])).union()
        is_wanted = ~self.left_out(users, self.seen, split).contains(hits.owners, hits.values)
        if not users.liked.all():
            regretted = users.items.where(users.latest_per_item_mask(split) & ~users.liked)
            is_wanted &= ~regretted.contains(hits.owners, hits.values)
        if self.seen == "only":
            earlier = users.items.where(self.is_hit(users) & (users.splits < SPLITS[split]))
            is_wanted &= earlier.contains(hits.owners, hits.values)
        return hits.where(is_wanted)

    def cases(self, users: pa.Table, split: str) -> pa.Table:
        """Turn a block of the `users` table into the cases that are scored, each of which wants something.

        Event by event, a session makes several cases. They keep its `user` and lose its `vector`.
        """
        if self.event_by_event:
            histories = Histories.from_table(users)
            is_answer = self.is_hit(histories) & (histories.splits == SPLITS[split])
            users = next_event_cases(users, is_answer, split, np.array(self.actions, np.int8), self.repeats)
        return users.filter(self.wanted(Histories.from_table(users), split).lengths > 0)


def _named_events(target: str, data: DataSummary) -> tuple[str, ...]:
    """`target` is one name, or several as `[cart,purchase]`."""
    liked = [event["name"] for event in data["events"] if event["weight"] > 0]
    keys = [event_key(name.strip(" '\"")) for name in target.strip("[] ").split(",")]
    if keys == [ALL_EVENTS] and ALL_EVENTS not in liked:
        return ()
    if not data["events"]:
        if holds_purchases(data["headers"]) and {action_of(key, 1) for key in keys} == {Action.PURCHASE}:
            return ()  # every row of an order log is one
        raise DistRecError(f"target={target}: the data has no events (columns.event= names them)")
    if unknown := [key for key in keys if key not in liked]:
        raise DistRecError(
            f"target={target}: {unknown[0]!r} is no event of the data with a weight above 0; "
            f"give {ALL_EVENTS}, or some of {listed(liked)}"
        )
    return _strongest_first(set(keys), data)


def _strongest_first(names: set[str], data: DataSummary) -> tuple[str, ...]:
    ordered = sorted(data["events"], key=lambda event: (-event["weight"], event["name"]))
    return tuple(event["name"] for event in ordered if event["name"] in names)


def _strongest_events(data: Prepared, targets: Targets) -> tuple[str, ...]:
    """Return the events down to the greatest weight at which enough validation users want something."""
    events = data.manifest["events"]
    weights = sorted({event["weight"] for event in events if event["weight"] > 0}, reverse=True)
    choices = [
        _strongest_first({event["name"] for event in events if event["weight"] >= weight}, data.manifest)
        for weight in weights[:-1]
    ]
    counts = _wanting_users(data, [replace(targets, events=one).reading(data.manifest) for one in choices])
    return next((one for one, count in zip(choices, counts, strict=True) if count >= ENOUGH_USERS), ())


def _wanting_users(data: Prepared, choices: Sequence[Targets]) -> list[int]:
    """Count each choice's validation users, and stop as soon as the first choice has enough."""
    counts = [0] * len(choices)
    for table in data.shards("users").read(HISTORY_COLUMNS) if choices else ():
        users = Histories.from_table(table)
        for place, targets in enumerate(choices):
            counts[place] += int(np.count_nonzero(targets.wanted(users, "valid").lengths))
        if counts[0] >= ENOUGH_USERS:
            break
    return counts


def _has_next_events(data: Prepared) -> bool:
    """Guests who order once are anonymous too, but none of their rows follows another."""
    blocks = map(Histories.from_table, data.shards("users").read(HISTORY_COLUMNS))
    return any(len(next_events(users, users.liked & (users.splits == VALID)).values) for users in blocks)
