"""Checks that need every row of the table `raw`. Each stops where the log could be read in another way."""

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.partitions import Partitions
from dist_rec.data.read.headers import Headers, listed, naming
from dist_rec.data.read.known_headers import known_among
from dist_rec.data.read.workspace import double

_FEWEST_ROWS = 20
_FEWEST_ORDERS = 10
_MOST_LINES = 1000  # of an order
_FEWEST_UNRATED = 10


def require_real_items(rows: Partitions, headers: Headers) -> None:
    """Stop if the `item_id` only numbers the lines of orders, and another header could name their items."""
    if "item_id" in headers.mapped or not headers.unread:
        return
    likely = known_among(headers.unread, "item_id")
    parts = rows.table("SELECT count(item_id), approx_count_distinct(item_id) FROM raw")
    counts, about = (column.to_numpy() for column in parts.columns)
    may_count_lines = (likely or "basket_id" in headers.used) and about.max() <= 2 * _MOST_LINES
    if counts.sum() < _FEWEST_ROWS or not (may_count_lines or 2 * about.sum() > counts.sum()):
        return
    items = rows.distinct("item_id", "raw")
    if items == counts.sum():
        sign = "none of its values occurs twice"
    elif may_count_lines and items <= _MOST_LINES and _counts_lines(rows):
        sign = "it counts up anew within each order"
    else:
        return
    header = headers.used["item_id"][0]
    keys = " or ".join(naming("item_id", other) for other in likely)
    raise DistRecError(
        f"the header {header!r} seems to number the rows and not to name items, as {sign}. "
        f"Set {keys or f'columns.item_id= to one of {listed(headers.unread)}'}; "
        f"if it does name the items, set {naming('item_id', header)}"
    )


def _counts_lines(rows: Partitions) -> bool:
    """Whether nearly every order has just the lowest numbers: 1, 2, 3, or 10, 20, 30."""
    places = rows.table(
        "SELECT DISTINCT item_id FROM raw WHERE try_cast(item_id AS INT) NOT NULL",
        "SELECT item_id, rank() OVER (ORDER BY item_id::INT) AS line FROM parts GROUP BY item_id",
    )
    lines = rows.grouped(
        """SELECT DISTINCT hash(user_id, coalesce(basket_key, hash(time))) AS key, item_id
        FROM raw WHERE item_id NOT NULL"""
    )
    parts = lines.table(
        """SELECT count(*), count(*) FILTER (last = lines), coalesce(max(lines), 0)
        FROM (SELECT max(line) AS last, count(DISTINCT item_id) AS lines
              FROM grouped LEFT JOIN places USING (item_id) GROUP BY key)""",
        places=places,
    )
    orders, counted, most_lines = (column.to_numpy() for column in parts.columns)
    return orders.sum() >= _FEWEST_ORDERS and counted.sum() >= 0.95 * orders.sum() and most_lines.max() > 1


def require_real_ratings(rows: Partitions, headers: Headers, options: DataOptions) -> None:
    """Stop if the lowest rating is 0 or -1, and far commoner than the next. It may mean "not rated"."""
    if "rating" not in headers.used or options.unrated is not None:
        return
    lowest, highest = rows.aggregate("raw", "min(rating)", "max(rating)")
    if lowest not in (0, -1) or highest <= 2:
        return
    [second] = rows.aggregate(f"raw WHERE rating > {lowest}", "min(rating)")
    of_lowest, of_next = rows.aggregate(
        f"raw WHERE rating < {double(highest)}",
        f"count(*) FILTER (rating = {lowest})",
        f"count(*) FILTER (rating > {lowest} AND rating <= {double(max(highest / 10, 1, second))})",
    )
    if of_lowest >= _FEWEST_UNRATED and of_lowest > 1.5 * of_next + of_next**0.5:
        raise DistRecError(
            f"{of_lowest:,} rows have {lowest:g} under {headers.used['rating'][0]!r}, and {of_next:,} the "
            f"next rating. If {lowest:g} means not rated, set unrated={lowest:g}. If it is the worst rating, "
            f"set unrated={lowest - 1:g}, which no row has"
        )
