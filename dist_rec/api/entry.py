"""`fit` and `load`."""

import os
from inspect import signature
from typing import Any

from dist_rec.api.arguments import as_path, plain_settings
from dist_rec.api.articles import ArticleRecommender
from dist_rec.api.forking import fork_safe
from dist_rec.api.items import ItemRecommender
from dist_rec.api.values import Rows
from dist_rec.config import TrainConfig
from dist_rec.config.composition import compose_model_config, fixes_the_batch, with_values
from dist_rec.core.credentials import take_secrets
from dist_rec.core.errors import DistRecError, actionable
from dist_rec.models import model_class
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.opening import find_run
from dist_rec.storage.readers import command_scope


@fork_safe
def load(run: str | os.PathLike[str], **settings: Any) -> ItemRecommender | ArticleRecommender:
    """Open a RUN or its `model/` folder. This needs neither Ray nor the training data.

    The current version is read or memory-mapped, and replacing or deleting the folder does not affect it.
    `settings` are those of the returned class: `device`, `index`, `recall`, and `popularity` or `pool`.
    """
    of_items = Bundle.open(find_run(os.fspath(run))).kind == "reviews"
    kind = ItemRecommender if of_items else ArticleRecommender
    for key in settings.keys() - (known := signature(kind).parameters.keys() - {"run"}):
        raise DistRecError(f"{key} is not a setting of this model; it takes {', '.join(sorted(known))}")
    return kind(run, **settings)


@command_scope()
def fit(
    name: str, /, data: str | os.PathLike[str] | Rows | None = None, **settings: Any
) -> ItemRecommender | ArticleRecommender:
    """Train the MODEL `name` as `dist-rec train` would, and load it.

    `data` is a SOURCE, a table of reviews or of articles, or a mapping of `articles`, `train` and so on to
    tables. It may be left out only in a bare call, which trains on generated demo data.
    `settings` are that command's keys, such as `out="runs/a"`, `epochs=20` or `model={"dim": 128}`.
    `items`, the catalogue, and `profiles` are each a file or a table.
    """
    from dist_rec.commands.train.run import train

    for key in "items", "profiles":
        if settings.get(key) is not None:
            settings[key] = as_path(settings[key])
    kind, values = model_class(name), plain_settings(settings)
    preset = [f"preset={values.pop('preset')}"] if "preset" in values else []
    config = with_values(compose_model_config(TrainConfig, name, kind.Config(), preset), values)
    if fixes_the_batch(values):
        config.scale_batch = False
    try:
        if data is not None:
            [config.data] = take_secrets(as_path(data, kind.kind))
        return load(train(config, list(values))[0].uri, device=config.device)
    except (OSError, MemoryError, RuntimeError) as error:
        if problem := actionable(error):
            raise problem from error
        raise
