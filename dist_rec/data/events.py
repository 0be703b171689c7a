"""Event types, and how much a row of each says."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from dist_rec.errors import DistRecError

UNKNOWN_WEIGHT = 1.0

_LIKES = "like liked thumbsup upvote fav favorite favourite"
_USUAL = {
    1.0: "view viewed pv pageview itemview viewitem productview detail click clicks clicked read watch play "
    "listen rate rating review",
    2.0: "share comment bookmark save download wishlist addtowishlist",
    3.0: f"cart carts addtocart addcart basket addtobasket checkout begincheckout {_LIKES}",
    5.0: "purchase purchased buy bought order orders ordered transaction",
    0.0: "impression removefromcart",
    -1.0: "dislike disliked thumbsdown downvote notinterested hide return returned refund",
}
_USUAL_WEIGHTS = {name: weight for weight, names in _USUAL.items() for name in names.split()}


def event_key(name: object) -> str:
    """`Add To Cart`, `add_to_cart` and `addtocart` are one type. A code such as -1 keeps its sign."""
    return re.sub(r"[\s_]|(?<=\w)-", "", unicodedata.normalize("NFKC", str(name))).casefold()


def known_weight(name: str, given: Mapping[str, float]) -> float | None:
    """The weight that the `events` key gives the type, else the usual one of a well-known name."""
    return given.get(event_key(name), _USUAL_WEIGHTS.get(event_key(name)))


def is_like(name: str) -> bool:
    """Whether the event is an opinion, which may overturn an earlier dislike or rating."""
    return event_key(name) in _LIKES.split()


def checked_events(given: Mapping[Any, Any]) -> dict[str, float]:
    """The `events` key in the one spelling that is stored."""
    for name, weight in given.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
            raise DistRecError(
                f"events.{name}={weight}: must be a number, as in events={{view:1,dislike:-1}}"
            )
    return dict(sorted((event_key(name), float(weight)) for name, weight in given.items()))
