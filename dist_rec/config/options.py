"""How a key is declared and checked."""

import math
from dataclasses import field, fields, is_dataclass
from typing import Any

from dist_rec.core.errors import DistRecError


def option(
    default: Any,
    help: str,
    *,
    choices: tuple[Any, ...] = (),
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    limits = {"choices": choices, "at_least": at_least, "above": above, "at_most": at_most, "below": below}
    return field(default=default, metadata={"help": help, **limits})


def mapping(help: str) -> Any:
    """A key whose entries are set as `key.name=value`."""
    return field(default_factory=dict, metadata={"help": help})


def check(config: Any, prefix: str = "") -> None:
    """Refuse a value outside what its `option` allows."""
    for entry in fields(config):
        value = getattr(config, entry.name)
        if is_dataclass(value):
            check(value, f"{prefix}{entry.name}.")
        elif value is not None and (rule := _broken_rule(value, entry.metadata)):
            raise DistRecError(f"{prefix}{entry.name}={value}: must be {rule}")


def _broken_rule(value: Any, limits: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if value == "":
        return "given a value"
    if limits.get("choices") and value not in limits["choices"]:
        return "one of " + ", ".join(map(str, limits["choices"]))
    if limits.get("at_least") is not None and value < limits["at_least"]:
        return f"at least {limits['at_least']}"
    if limits.get("above") is not None and value <= limits["above"]:
        return f"above {limits['above']}"
    if limits.get("at_most") is not None and value > limits["at_most"]:
        return f"at most {limits['at_most']:,}"
    if limits.get("below") is not None and value >= limits["below"]:
        return f"below {limits['below']}"
    return None


def shown(value: Any) -> str:
    """A value as it is typed on the command line."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def subset(config: Any, part: type) -> dict[str, Any]:
    """The values of the keys that `config` inherits from `part`."""
    return {entry.name: getattr(config, entry.name) for entry in fields(part)}
