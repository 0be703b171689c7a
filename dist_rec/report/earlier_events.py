"""What a user has already done with an item, for explaining a repeat."""

from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from dist_rec.data.interactions.baskets import holds_purchases
from dist_rec.data.interactions.event_names import Action
from dist_rec.data.interactions.events import actions_by_code
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.row_columns import NO_EVENT
from dist_rec.storage.schemas import DataSummary

# Times before 1973 are places in a sequence, and no dates. Python's dates end with the year 9999.
_FIRST_DATE = 1e8
_LAST_DATE = 2.5e11
_VERBS = {
    "purchase": "bought",
    "return": "returned",
    "view": "viewed",
    "like": "liked",
    "dislike": "disliked",
}


class Earlier(NamedTuple):
    event: str
    times: int  # counted in baskets, since an order may hold an item on two lines
    last: datetime | None


def earlier_events(user: Histories, item: int, data: DataSummary) -> list[Earlier]:
    """Return each kind of row that one user's log has of the item, the latest first."""
    actions = actions_by_code(data["events"], holds_purchases(data["headers"]))
    rows_by_event: dict[str, list[int]] = {}
    for row in np.flatnonzero(user.items.values == item)[::-1].tolist():
        code = user.events[row]
        is_rated = not np.isnan(user.ratings[row])
        if user.quantities[row] < 0 and code == NO_EVENT:
            event = "return"
        elif actions[code] == Action.PURCHASE:
            event = "purchase" if user.liked[row] or is_rated else "return"
        elif actions[code] == Action.VIEW and user.liked[row]:
            event = "view"
        elif code != NO_EVENT:
            event = data["events"][code]["name"]
        elif is_rated or not user.liked[row]:
            event = "like" if user.liked[row] else "dislike"
        else:
            event = "interaction"
        rows_by_event.setdefault(event, []).append(row)
    return [
        Earlier(event, len(np.unique(user.baskets[rows])), _moment(user.times[rows[0]]))
        for event, rows in rows_by_event.items()
    ]


def told(events: list[Earlier]) -> str | None:
    """Return the events in words, or None if there is none."""
    phrases = []
    for event, count, last in events:
        phrase = _VERBS.get(event, f"{event}:") + (" once" if count == 1 else f" {count:,} times")
        if last is not None:
            phrase += f", {'on' if count == 1 else 'last on'} {last.date()}"
        phrases.append(phrase)
    return "; ".join(phrases) or None


def _moment(seconds: float) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if _FIRST_DATE < seconds < _LAST_DATE else None
