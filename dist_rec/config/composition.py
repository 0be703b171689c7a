"""Command-line words to a typed config, through Hydra's compose API.

`@hydra.main` is no use here: it refuses the positional MODEL.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import chdir, nullcontext, suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dist_rec.config import ListOptions, ModelConfig, TrainConfig, TuneConfig, check
from dist_rec.config.rule_words import split_rule_words
from dist_rec.core.credentials import take_secrets_of
from dist_rec.core.errors import DistRecError, first_line, masked, nearest

C = TypeVar("C")

_HEADER_KEYS = ("columns", "item_columns", "profile_columns")  # their entries are headers or positions
_PACKAGE = Path(__file__).parents[1]
# A wheel carries configs/ inside the package; a checkout has it beside the package.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose_config(kind: type[C], words: Sequence[str]) -> C:
    """The config of a command that takes no MODEL."""
    schema = kind()
    rules, others = split_rule_words(words) if isinstance(schema, ListOptions) else ({}, words)
    config = _compose(schema, "schema", _overrides(others, _key_types(schema)))
    vars(config).update(rules | _event_weights(words))
    return config


def compose_model_config(kind: type[C], name: str, model: ModelConfig, words: Sequence[str]) -> C:
    """The config of `train` or `tune`: the schema, the model's file, a preset, then the words."""
    assert issubclass(kind, TrainConfig)
    schema = kind(name=name, model=model)
    keys = _key_types(schema)
    groups = [f"model={name}"]
    if isinstance(schema, TuneConfig):
        keys |= {f"search.{key}": list for key in searchable_keys(model)}
        groups.append(f"search={name}")
    config = _compose(schema, "run", groups + _overrides(words, keys | {"preset": name}))
    vars(config).update(_event_weights(words))
    given = given_keys(words)
    if fixes_the_batch(given):
        config.scale_batch = False
    if isinstance(config, TuneConfig):
        # A key that the user fixed is not searched.
        config.search = {
            key: values
            for key, values in flatten(config.search).items()
            if values is not None and (key not in given or f"search.{key}" in given)
        }
    return cast(C, config)


def presets() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("preset/*"))


def model_of_preset(preset: str) -> str:
    return preset.partition("_")[0]


def given_keys(words: Sequence[str]) -> list[str]:
    """The keys that the user set, as against those that a default, a model or a preset did."""
    return [word.partition("=")[0].lstrip("+") for word in words if "=" in word]


def fixes_the_batch(given: Collection[str]) -> bool:
    """A batch or a rate that the user chose is not scaled, unless they ask for that too."""
    chosen = ("batch_size", "lr", "search.batch_size", "search.lr")
    return "scale_batch" not in given and any(key in given for key in chosen)


def searchable_keys(model: ModelConfig) -> list[str]:
    return ["lr", "batch_size", "averaging", *(f"model.{entry.name}" for entry in fields(model))]


def with_values(config: C, values: Mapping[str, Any]) -> C:
    """A checked copy of `config` with dotted keys replaced."""
    node, keys = OmegaConf.structured(escaped(config)), _key_types(config)
    for key, value in values.items():
        if key not in keys and key.partition(".")[0] not in {*_HEADER_KEYS, "events"} & keys.keys():
            raise DistRecError(f"unknown key {key!r}; the nearest is {nearest(key, keys)!r}")
        try:
            _assign(node, key, value)
        except OmegaConfBaseException as error:
            raise DistRecError(f"{key}={value}: {first_line(error)}") from None
    changed = OmegaConf.to_object(node)
    take_secrets_of(changed)
    check(changed)
    return cast(C, changed)


def escaped(value: Any) -> Any:
    """A copy of a config, or of a value in it, in whose strings OmegaConf finds no interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if isinstance(value, dict):
        return {key: escaped(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [escaped(entry) for entry in value]
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{entry.name: escaped(getattr(value, entry.name)) for entry in fields(value)})
    return value


def _assign(node: Any, key: str, value: Any) -> None:
    """`${` starts an interpolation, as in `out=runs/${name}`, if that resolves and no such path exists."""
    if isinstance(value, str) and "${" in value and not _names_a_path(value):
        with suppress(OmegaConfBaseException):
            OmegaConf.update(node, key, value, force_add=True)
            OmegaConf.select(node, key)
            return
    OmegaConf.update(node, key, escaped(value), force_add=True)


def _names_a_path(value: str) -> bool:
    """Whether a local path exists as far as the last of its parts that holds `${`."""
    head, mark, tail = value.rpartition("${")
    return os.path.exists(os.path.expanduser(head + mark + tail.partition("/")[0]))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _key_types(schema: Any) -> dict[str, Any]:
    keys = {entry.name: entry.type for entry in fields(schema) if entry.metadata}
    keys.pop("search", None)
    if isinstance(schema, TrainConfig):
        keys |= {f"model.{entry.name}": entry.type for entry in fields(schema.model)}
    return keys


def _overrides(words: Sequence[str], keys: Mapping[str, Any]) -> list[str]:
    overrides = []
    for word in words:
        key, equals, value = word.partition("=")
        key = key.lstrip("+")
        if not equals:
            raise DistRecError(f"expected key=value, got {word!r}; see --help")
        if (mapping := key.partition(".")[0]) in _HEADER_KEYS and mapping in keys:
            named = key != mapping and not value.isdigit() and value != "null"
            overrides.append(f"++{key}={_as_text(value) if named else value}")
            continue
        if key.partition(".")[0] == "events" and "events" in keys:
            continue  # `_event_weights` reads it
        if key not in keys:
            key = masked(word).partition("=")[0].lstrip("+")  # the `=` may be part of a URL's secret
            raise DistRecError(f"unknown key {key!r}; the nearest is {nearest(key, keys)!r}")
        if key == "preset" and value not in presets():
            raise DistRecError(f"unknown preset {value!r}; the nearest is {nearest(value, presets())!r}")
        if key == "preset" and not keys[key].startswith(family := model_of_preset(value)):
            raise DistRecError(f"preset={value} is for {family}, not {keys[key]}")
        if keys[key] in (str, str | None) and value != "null":
            value = _as_text(value)
        overrides.append(f"++{key}={value}" if key.startswith("search.") else f"{key}={value}")
    return overrides


def _event_weights(words: Sequence[str]) -> dict[str, Any]:
    """The key `events`, if it is given. Hydra's grammar allows only ASCII in the names of a mapping."""
    weights: dict[str, Any] = {}
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        entries = []
        if key.startswith("events."):
            entries = [f"{key.removeprefix('events.')}:{value}"]
        elif key == "events":
            entries = [entry for entry in value.strip("{} ").split(",") if entry.strip()]
        for name, colon, weight in (entry.rpartition(":") for entry in entries):
            if not colon:
                raise DistRecError(f"events={value}: write it as events={{view:1,dislike:-1}}")
            weights[name := name.strip(" '\"")] = weight.strip()
            with suppress(ValueError):  # the data's checks name a weight that is no number
                weights[name] = float(weight)
    return {"events": weights} if weights else {}


def _as_text(value: str) -> str:
    """Paths and headers hold spaces, commas, brackets and accents, which Hydra's grammar would claim."""
    return value if value.startswith(("'", '"')) else QuotedString(value, Quote.single).with_quotes()


def _compose(schema: C, config_name: str, overrides: list[str]) -> C:
    ConfigStore.instance().store("schema", node=schema)
    try:
        # Hydra would take every `${` for an interpolation, so those values are assigned afterwards.
        # It also parses the name of the working directory.
        elsewhere = chdir("/") if "${" in os.getcwd() else nullcontext()
        with elsewhere, initialize_config_dir(str(CONFIGS), version_base="1.3"):
            node = compose(config_name, [override for override in overrides if "${" not in override])
        for later in OverridesParser.create().parse_overrides([one for one in overrides if "${" in one]):
            _assign(node, later.key_or_group, later.value())
        config = OmegaConf.to_object(node)
    except OverrideParseException as error:
        raise DistRecError(
            f"cannot read {error.override.lstrip('+')}; put double quotes round special characters"
        ) from None  # Hydra's own errors quote the value, and so any secret in it
    except (HydraException, OmegaConfBaseException) as error:
        cause = f": {first_line(error.__cause__)}" if error.__cause__ else ""
        raise DistRecError(first_line(error) + cause) from None
    take_secrets_of(config)
    check(config)
    return cast(C, config)
