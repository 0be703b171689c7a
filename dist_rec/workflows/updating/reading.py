"""The settings by which an update's files are read."""

from dataclasses import replace

from dist_rec.config import DataOptions, ReadOptions, UpdateConfig, subset
from dist_rec.serving.bundle import Bundle


def reading_options(bundle: Bundle, config: UpdateConfig) -> DataOptions:
    """Those that the model's data was prepared with, unless the command gives others."""
    defaults = vars(ReadOptions())
    given = {key: value for key, value in subset(config, ReadOptions).items() if value != defaults[key]}
    options = DataOptions(**bundle.options)
    given["date_format"] = config.date_format or options.date_format
    given["columns"] = options.columns | config.columns
    return replace(options, **given)
