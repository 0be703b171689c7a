"""`fit` and `load`."""

import hashlib
import os
from collections.abc import Mapping
from datetime import date
from inspect import signature
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_rec.api.articles import ArticleRecommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.items import ItemRecommender
from dist_rec.api.values import Rows, as_table
from dist_rec.composition import compose_model_config, fixes_the_batch, flatten, with_values
from dist_rec.config import TrainConfig
from dist_rec.errors import DistRecError, actionable
from dist_rec.io.storage import Location, storage_root
from dist_rec.models import model_class
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.opening import find_run

_ARTICLE_TABLES = ("articles", "train", "valid", "test", "feedback")


@fork_safe
def load(run: str | os.PathLike[str], **settings: Any) -> ItemRecommender | ArticleRecommender:
    """Open a RUN or its `model/` folder. This needs neither Ray nor the training data.

    The current version is read into memory, and nothing that later happens to the folder affects it.
    `settings` are those of the returned class: `device`, `index`, `recall`, and `popularity` or `pool`.
    """
    of_items = Bundle.open(find_run(os.fspath(run))).kind == "reviews"
    kind = ItemRecommender if of_items else ArticleRecommender
    for key in settings.keys() - (known := signature(kind).parameters.keys() - {"run"}):
        raise DistRecError(f"{key} is not a setting of this model; it takes {', '.join(sorted(known))}")
    return kind(run, **settings)


def fit(
    name: str, /, data: str | os.PathLike[str] | Rows = "demo", **settings: Any
) -> ItemRecommender | ArticleRecommender:
    """Train the MODEL `name` as `dist-rec train` would, and load it.

    `data` is a SOURCE, a table of reviews, or a mapping of `articles`, `train` and so on to tables.
    `settings` are that command's keys, such as `out="runs/a"`, `epochs=20` or `model={"dim": 128}`.
    `items`, the catalogue, is a file or a table.
    """
    from dist_rec.workflows.training import train

    if not isinstance(settings.get("items"), str | os.PathLike | None):
        settings["items"] = _stored(settings["items"], "reviews").uri
    kind, values = model_class(name), {key: _plain(value) for key, value in flatten(settings).items()}
    preset = [f"preset={values.pop('preset')}"] if "preset" in values else []
    config = with_values(compose_model_config(TrainConfig, name, kind.Config(), preset), values)
    if fixes_the_batch(values):
        config.scale_batch = False
    try:
        config.data = os.fspath(data) if isinstance(data, str | os.PathLike) else _stored(data, kind.kind).uri
        return load(train(config, list(values))[0].uri, device=config.device)
    except (OSError, MemoryError, RuntimeError) as error:
        if problem := actionable(error):
            raise problem from error
        raise


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def _stored(data: Rows, kind: str) -> Location:
    """Tables as Parquet files named by their content, so that they take the same path as any other data."""
    if kind == "articles" and not (isinstance(data, Mapping) and data.keys() <= set(_ARTICLE_TABLES)):
        raise DistRecError(f"for articles, data maps these names to tables: {', '.join(_ARTICLE_TABLES)}")
    contents, key = {}, hashlib.sha256()
    for name, rows in sorted(data.items()) if kind == "articles" else [("reviews", data)]:
        pq.write_table(as_table(rows, name).replace_schema_metadata(), sink := pa.BufferOutputStream())
        contents[name] = sink.getvalue()
        key.update(name.encode())
        key.update(contents[name])
    folder = storage_root() / "tables" / key.hexdigest()[:16]
    for name, content in contents.items():
        file = folder / f"{name}.parquet"
        if not file.exists() or file.read_bytes() != memoryview(content).cast("B"):
            file.write_bytes(content)
    return folder
