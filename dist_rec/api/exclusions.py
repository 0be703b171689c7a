"""Reading `exclude`, which maps users to the items that each must not get."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import chain

import numpy as np

from dist_rec.api.values import Id, Ids, Numbering, as_mapping

NO_MAPPING = "exclude must map users to their items; for items that nobody may get, use deny"


def read_exclusions(
    exclude: Mapping[Id, Ids], served: list[str], users: Numbering, items: Numbering, unknown: str
) -> tuple[dict[str, list[np.ndarray]], list[str]]:
    """Return the items that each of the `served` users must not get, and the unknown ids in `exclude`."""
    given = as_mapping(exclude, NO_MAPPING)
    keys = {name: [name] for name in served if name in given}
    strangers = []
    if others := [name for name in given if name not in keys]:
        spellings = defaultdict(list)
        for name in served:
            spellings[users.identity(name)].append(name)
        for key in others:
            if not (names := spellings.get(users.identity(key), [])):
                strangers += users.split([key], unknown, "exclude")[1]
            for name in names:
                keys.setdefault(name, []).append(key)
    numbers = {}
    for key in dict.fromkeys(chain(*keys.values())):
        numbers[key], unmatched = items.split(given[key], unknown, "exclude")
        strangers += unmatched
    return {name: [numbers[key] for key in own] for name, own in keys.items()}, strangers
