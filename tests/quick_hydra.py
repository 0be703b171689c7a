"""Hydra's `compose`, reading each set of config files only once.

A command composes once, but the tests run thousands of commands in one process, and would spend a tenth of
their time on it. Commands in a subprocess, and every mistake, still take Hydra's whole path.
"""

from copy import deepcopy

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

_composed = {}


def compose(config_name, overrides):
    groups = [word for word in overrides if word.startswith(("model=", "search=", "preset="))]
    key = OmegaConf.get_type(ConfigStore.instance().repo["schema.yaml"].node), config_name, *groups
    try:
        values = OverridesParser.create().parse_overrides([word for word in overrides if word not in groups])
        assert not any(value.is_sweep_override() for value in values)
        if key not in _composed:
            _composed[key] = hydra.compose(config_name, groups)
        node = deepcopy(_composed[key])
        ConfigLoaderImpl._apply_overrides_to_config(values, node)
        return node
    except Exception:
        return hydra.compose(config_name, overrides)
