"""What a row means. Files, updates and the histories of requests all take it from here."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.event_names import USUAL, Action
from dist_rec.data.read.headers import listed

MOST_WEIGHT = 1e30  # so that a weight fits single precision
_TOPS = 1, 5, 10  # of the usual scales of ratings


class Meaning(NamedTuple):
    liked: Any
    verdict: Any  # whether the row is explicit, so that a view or a heavier row does not replace it
    negative: Any  # whether it is against the item or takes something back, whatever its rating
    is_empty: Any  # whether it is the purchase of nothing, which is dropped


def row_meaning(
    event_weight: Any,
    weight: Any,
    action: Any,
    rated: Any,
    rating: Any,
    positive_above: Any,
    quantity: Any = 1.0,
) -> Meaning:
    """The arguments are NumPy arrays or DuckDB expressions, which have the same operators.

    A missing event, weight or quantity is given as 1. One or more that are negative make a dislike.
    """
    negative = (event_weight < 0) | (weight < 0) | (quantity < 0)
    rated_low = rated & (rating <= positive_above)
    is_empty = ~negative & ~rated & (quantity == 0) & (action == Action.PURCHASE.value)
    return Meaning(~negative & ~rated_low, is_verdict(rated, negative, action), negative, is_empty)


def is_verdict(rated: Any, negative: Any, action: Any) -> Any:
    """To take an item out of a cart or off a list is no verdict on it."""
    of_a_list = (action == Action.CART.value) | (action == Action.SAVE.value)
    return rated | (action == Action.OPINION.value) | (negative & ~of_a_list)


def require_scale(ratings: np.ndarray, highest: float | None, positive_above: float) -> None:
    """Refuse ratings beyond the scale of a model's own, of which `highest` is the highest.

    A model of five stars would take 4 out of 10 for a like. `True` is given as the threshold plus 1.
    """
    top = next((top for top in _TOPS if highest is not None and highest <= top), math.inf)
    if (beyond := ratings[(ratings > top) & (ratings != positive_above + 1)]).size:
        raise DistRecError(
            f"the rating {beyond[0]:g} is on another scale than the model's, which ends at {top}; "
            "convert the ratings, or give true and false"
        )


def event_key(name: object) -> str:
    """`Add To Cart`, `add_to_cart` and `addtocart` are one type. A code such as -1 keeps its sign."""
    return re.sub(r"[\s_]|(?<=\w)-", "", unicodedata.normalize("NFKC", str(name))).casefold()


def event_weights(names: Iterable[str], given: Mapping[str, float], otherwise: str) -> dict[str, float]:
    """The weight of each name, by its `event_key`: the `given` one, or else the usual one.

    A name with neither is an error, which ends with the advice `otherwise`.
    """
    weights: dict[str, float] = {}
    unknown: dict[str, str] = {}
    for name in sorted(set(names)):
        key = event_key(name)
        if key in given:
            weights[key] = given[key]
        elif key in USUAL:
            weights[key] = float(USUAL[key].weight)
        else:
            unknown.setdefault(key, name)
    if unknown:
        entries = listed([f"{name[:50]}:WEIGHT" for name in unknown.values()], ",")
        raise DistRecError(
            f"the meaning of some events is not known; set 'events={{{entries}}}', where a WEIGHT is 1 for "
            f"a view, 5 for a purchase, -1 for a dislike and 0 to drop the row. {otherwise}"
        )
    return dict(sorted(weights.items()))


def click_label(event: str | None, weight: float | None) -> float | None:
    """The label of an unrated row in a feed of articles: 1 for a like, 0 for a dislike, None for neither."""
    advice = "A model of articles takes no such key, so give the row a `rating` or a `weight` in its place"
    of_event = event_weights([event], {}, advice)[event_key(event)] if event else 1.0
    of_row = 1.0 if weight is None else weight
    meaning = row_meaning(np.float64(of_event), np.float64(of_row), Action.OTHER, np.False_, np.nan, 0.0)
    return float(meaning.liked) if of_event * of_row else None


def action_of(key: str, weight: float) -> Action:
    """A name that was given a weight of the unusual sign, such as a library's `return`, is just a name."""
    usual = USUAL.get(key)
    return usual.action if usual and usual.weight * weight > 0 else Action.OTHER


def actions_by_code(events: Sequence[Mapping[str, Any]], purchases: bool = False) -> np.ndarray:
    """The action of each of a manifest's `events`. One more follows them, which `NO_EVENT` indexes.

    That one is a purchase in a log that holds `purchases`.
    """
    actions = [action_of(event["name"], event["weight"]) for event in events]
    return np.array([*actions, Action.PURCHASE if purchases else Action.OTHER], np.int8)


def is_stray(unreadable: int, filled: int) -> bool:
    """Whether the unreadable cells are faults in a column of numbers, and so must not be passed over."""
    return 2 * unreadable < filled


def checked_events(given: Mapping[Any, Any]) -> dict[str, float]:
    """The `events` key in the one spelling that is stored."""
    for name, weight in given.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
            raise DistRecError(
                f"events.{name}={weight}: must be a number, as in events={{view:1,dislike:-1}}"
            )
    return dict(sorted((event_key(name), float(weight)) for name, weight in given.items()))
