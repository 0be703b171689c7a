"""The rules that find what a row is: its event, its order's status, or the sign of its quantity."""

import re
from collections import Counter
from collections.abc import Sequence

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.event_names import STATUSES, USUAL
from dist_rec.data.interactions.events import event_key
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.read.choice import Choice
from dist_rec.data.read.headers import Headers, naming
from dist_rec.data.read.known_headers import (
    FLAGS_AGAINST,
    FLAGS_FOR,
    has_word,
    header_words,
    is_of_something_else,
    is_status,
    suggests_events,
)
from dist_rec.storage.schemas import EventType

_MOST_NAMES = 60  # in the sample of a column of events
_SMALL_COUNT = 12
_TAKEN_BACK = re.compile("refund|cancel|return(?!ing)|^void|chargeback")
_CANCELLED = re.compile("cancel|^void")
_BOOLEANS = {"1": True, "0": False, "true": True, "false": False, "t": True, "f": False}
_BOOLEANS |= {"yes": True, "no": False, "y": True, "n": False}


def choose_event(choice: Choice) -> None:
    """A column of well-known names of events is the event, under any header."""
    if not choice.is_open("event"):
        return
    present = choice.header("event")
    candidates = [header for header in choice.unread() if _holds_events(choice, header)]
    against = [header for header in candidates if _has_dislikes(choice, header)]
    if present and _known(choice, _names(choice, present)):
        candidates = [present, *(header for header in against if is_status(header))]
    elif not (plain := [header for header in candidates if not is_status(header)]):
        # An order may have a status for its payment and one for its delivery. A review has one too.
        candidates = against or ([] if present or choice.header("rating") else candidates[:1])
    else:
        candidates = list(dict.fromkeys(plain + against))
    if len({tuple(sorted(_names(choice, header).items())) for header in candidates}) > 1:
        keys = " or ".join(naming("event", header) for header in candidates)
        raise DistRecError(f"several columns say what happened in a row; set {keys}, or columns.event=null")
    if candidates and candidates[0] != present:
        choice.take("event", candidates[0])


def refuse_late_events(choice: Choice) -> None:
    """An update leaves unread what the training did, unless dislikes would then pass for likes."""
    if choice.header("event") or not choice.is_open("event"):
        return
    for header in choice.headers:
        if (
            header in choice.decision.reasons
            and _holds_events(choice, header)
            and _has_dislikes(choice, header)
        ):
            raise DistRecError(
                f"the header {header!r} was not read in training, and now holds events that are no likes; "
                f"set {naming('event', header)} to read it, or columns.event=null"
            )


def refuse_unread_flags(choice: Choice) -> None:
    """Without its `returned` or `clicked` column, every row of a log would be a like."""
    if choice.header("event") or choice.header("rating"):
        return
    if not (choice.is_open("event") and choice.is_open("rating")):
        return
    for header in choice.unread():
        name = "".join(word for word in header_words(header) if word not in ("is", "was", "has"))
        if name not in FLAGS_AGAINST + FLAGS_FOR:
            continue
        cells = {cell: _BOOLEANS.get(cell) for cell in sorted(_names(choice, header))}
        if None in cells.values() or (name in FLAGS_AGAINST) not in cells.values():
            continue
        weights = (1, -1) if name in FLAGS_AGAINST else (0, 1)
        events = ",".join(f"{cell}:{weights[bool(is_set)]}" for cell, is_set in cells.items())
        raise DistRecError(
            f"the header {header!r} says that some rows are no likes. To read it, set "
            f"{naming('event', header)} 'events={{{events}}}', where -1 is a dislike and 0 drops the row. "
            "To count every row as a like, set columns.event=null"
        )


def choose_quantity(choice: Choice) -> None:
    """A negative quantity is a return. A negative sum of money may be one, or a discount."""
    if choice.header("quantity") or not choice.is_open("quantity"):
        return
    signed = [header for header in choice.unread() if _has_some_negatives(choice, header)]
    quantities = [header for header in signed if has_word(header, "quantity")]
    if len(quantities) == 1:
        choice.take("quantity", quantities[0])
        return
    if not any(map(choice.header, ("event", "rating", "weight"))):
        quantities = quantities or [header for header in signed if has_word(header, "money")]
        quantities = quantities or [
            header for header in choice.unread() if _holds_signed_counts(choice, header)
        ]
    if quantities:
        keys = " or ".join(naming("quantity", header) for header in quantities)
        raise DistRecError(
            f"some values of {quantities[0]!r} are negative. If those rows are returns, set {keys}; "
            "to count them as likes, set columns.quantity=null"
        )


def spread_statuses(rows: Partitions, headers: Headers) -> None:
    """In `raw`, give an order's status to all its lines. An export may write it on the first alone."""
    if not any(map(is_status, headers.used.get("event", ()))):
        return
    order = "coalesce(basket_key, hash(time))"
    rows.run(
        f"""UPDATE raw SET event = status
        FROM (SELECT user_id AS buyer, {order} AS key, min(event) AS status FROM raw
              WHERE basket_key NOT NULL OR time NOT NULL GROUP BY ALL HAVING min(event) = max(event))
        WHERE event IS NULL AND user_id = buyer AND {order} = key"""
    )


def drop_cancelled(
    rows: Partitions, headers: Sequence[str], events: Sequence[EventType], tables: Sequence[str] = ("kept",)
) -> None:
    """Delete the lines of cancelled orders whose customer has the item in another order, in any of `tables`.

    A cancelled order says nothing of the other ones, so it must take nothing back. `headers` are the event's.
    """
    codes = [code for code, event in enumerate(events) if _CANCELLED.search(event["name"])]
    if not (codes and any(map(is_status, headers))):
        return
    order = "coalesce(basket_key, hash(own_time))"
    others = " UNION ".join(
        f"SELECT draw AS pair, {order} AS key FROM {table} WHERE event NOT IN {codes}" for table in tables
    )
    for table in tables:
        rows.run(
            f"DELETE FROM {table} USING ({others}) WHERE event IN {codes} AND draw = pair AND {order} <> key"
        )


def _names(choice: Choice, header: str) -> Counter[str]:
    """Return the rows of each `event_key`, unless the column has too many values to be one of events."""
    names: Counter[str] = Counter()
    for cell, count in choice.cells(header, _MOST_NAMES).items():
        names[event_key(cell)] += count
    return names


def _known(choice: Choice, names: Counter[str]) -> Counter[str]:
    given = {name for name in choice.options.events if name not in _BOOLEANS and not name.isdigit()}
    return Counter({name: count for name, count in names.items() if name in USUAL or name in given})


def _holds_events(choice: Choice, header: str) -> bool:
    """A type of product may be `watch`, and a page `search`, so the vaguer the header, the more must fit."""
    if is_of_something_else(header) or not (names := _names(choice, header)):
        return False
    known = _known(choice, names)
    share = known.total() / names.total()
    if is_status(header):
        return share >= 0.5 or any(map(_TAKEN_BACK.search, names))
    if has_word(header, "deed") and len(header_words(header)) == 1:
        return (len(names) > 1 and all(name.isalpha() and name not in _BOOLEANS for name in names)) or bool(
            known
        )
    if suggests_events(header):
        if any(map(_TAKEN_BACK.search, known)):
            return True
        return len(known) == len(names) or (len(known) > 1 and (share >= 0.5 or 2 * len(known) >= len(names)))
    return len(known.keys() - STATUSES.keys()) > 1 and share >= 0.8 and 2 * len(known) > len(names)


def _has_dislikes(choice: Choice, header: str) -> bool:
    names = _names(choice, header)
    return any(USUAL[name].weight < 0 if name in USUAL else _TAKEN_BACK.search(name) for name in names)


def _has_some_negatives(choice: Choice, header: str) -> bool:
    """If most are negative, the sign is a ledger's, as that of a discount or of stock that leaves is."""
    if has_word(header, "aside") or not (has_word(header, "quantity") or has_word(header, "money")):
        return False
    cells = choice.cells(header)
    numbers = {cell: count for cell, count in cells.items() if re.search("[1-9]", cell)}
    negatives = sum(count for cell, count in numbers.items() if re.fullmatch(r"\W?-\W?[\d., ]+", cell))
    return 0 < 2 * negatives <= sum(numbers.values())


def _holds_signed_counts(choice: Choice, header: str) -> bool:
    """Under any header, a quantity is a whole number that is mostly small, never 0 and seldom negative."""
    cells = choice.cells(header)
    if has_word(header, "aside") or "id" in header_words(header):
        return False
    if not cells or not all(re.fullmatch(r"-?[1-9]\d{0,8}(\.0+)?", cell) for cell in cells):
        return False
    negatives = sum(count for cell, count in cells.items() if float(cell) < 0)
    small = sum(count for cell, count in cells.items() if 0 < float(cell) <= _SMALL_COUNT)
    return 0 < 2 * negatives <= small and 2 * small >= cells.total()
