"""Checks that need every row of the table `raw`. Each stops where the log could be read in another way."""

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.headers import Headers, listed, naming
from dist_rec.data.read.known_headers import known_among
from dist_rec.data.read.workspace import Workspace

_FEWEST_ROWS = 20
_FEWEST_ORDERS = 10
_MOST_LINES = 1000  # of an order
_FEWEST_UNRATED = 10


def require_real_items(work: Workspace, headers: Headers) -> None:
    """Stop if the `item_id` only numbers the lines of orders, and another header could name their items."""
    if "item_id" in headers.mapped or not headers.unread:
        return
    likely = known_among(headers.unread, "item_id")
    rows, about = work.value("SELECT [count(item_id), approx_count_distinct(item_id)] FROM raw")
    if rows < _FEWEST_ROWS:
        return
    if 2 * about > rows and work.value("SELECT count(DISTINCT item_id) FROM raw") == rows:
        sign = "none of its values occurs twice"
    elif about <= _MOST_LINES and (likely or "basket_id" in headers.used) and _counts_lines(work):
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


def _counts_lines(work: Workspace) -> bool:
    """Whether nearly every order has just the lowest numbers: 1, 2, 3, or 10, 20, 30."""
    orders, counted, most_lines = work.value(
        """WITH places AS (SELECT item_id, rank() OVER (ORDER BY try_cast(item_id AS INT)) AS place
                           FROM (SELECT DISTINCT item_id FROM raw) WHERE try_cast(item_id AS INT) NOT NULL)
        SELECT [count(*), count(*) FILTER (last = lines), max(lines)]
        FROM (SELECT max(place) AS last, count(DISTINCT item_id) AS lines
              FROM raw LEFT JOIN places USING (item_id) WHERE item_id NOT NULL
              GROUP BY user_id, coalesce(basket_key, hash(time)))"""
    )
    return orders >= _FEWEST_ORDERS and counted >= 0.95 * orders and most_lines > 1


def require_real_ratings(work: Workspace, headers: Headers, options: DataOptions) -> None:
    """Stop if the lowest rating is 0 or -1, and far commoner than the next. It may mean "not rated"."""
    if "rating" not in headers.used or options.unrated is not None:
        return
    lowest, highest = work.value("SELECT [min(rating), max(rating)] FROM raw")
    if lowest not in (0, -1) or highest <= 2:
        return
    rows, of_next = work.value(
        """SELECT [count(*) FILTER (rating = $1),
                   count(*) FILTER (rating > $1 AND rating <= greatest(
                       $2 / 10, 1, (SELECT min(rating) FROM raw WHERE rating > $1)))]
        FROM raw WHERE rating < $2""",
        lowest,
        highest,
    )
    if rows >= _FEWEST_UNRATED and rows > 1.5 * of_next + of_next**0.5:
        raise DistRecError(
            f"{rows:,} rows have {lowest:g} under {headers.used['rating'][0]!r}, and {of_next:,} the next "
            f"rating. If {lowest:g} means not rated, set unrated={lowest:g}. If it is the worst rating, set "
            f"unrated={lowest - 1:g}, which no row has"
        )
