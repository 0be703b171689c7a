"""`where.*`, `max_per.*` and `show` on the command line.

They name users' own columns and values, so Hydra never sees them: it would make 7 of `007`, refuse the
brackets of `Pale Ale (IPA)`, and resolve `${...}`.
"""

import re
from collections.abc import Sequence
from typing import Any

from dist_rec.core.errors import DistRecError

_ENTRY = re.compile(r"""\s*("[^"]*"|'[^']*'|[^,]*?)\s*(?:,|$)""", re.DOTALL)
_EXAMPLES = {"where": "where.brand=[A,B] or where.price.max=20", "max_per": "max_per.brand=2"}


def split_rule_words(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of those three keys, and the other words."""
    rules: dict[str, Any] = {"where": {}, "max_per": {}, "show": []}
    others = []
    for word in words:
        key, equals, text = word.lstrip("+").partition("=")
        group, _, column = key.partition(".")
        if not equals or (group not in _EXAMPLES and key != "show"):
            others.append(word)
        elif not text:
            raise DistRecError(f"{key}=: must be given a value")
        elif key == "show":
            rules["show"] = [name for name in _entries(text.removeprefix("[").removesuffix("]")) if name]
        elif not column:
            raise DistRecError(f"{word}: name a column in the key, as {_EXAMPLES[group]}")
        elif group == "max_per":
            rules[group][column] = int(text) if text.isdecimal() else text
        elif text.startswith("[") and text.endswith("]"):
            rules[group][column] = _entries(text[1:-1])
        else:
            value = _value(text)
            rules[group][column] = [None] if value is None else value
    return rules, others


def _entries(text: str) -> list[str | None]:
    return [_value(entry) for entry in _ENTRY.findall(text) if entry]


def _value(text: str) -> str | None:
    """Quotes protect commas, brackets and the word null."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text == "null" else text
