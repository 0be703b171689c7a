"""Checks of an update's new rows against the earlier ones. docs/update_checks.md gives their limits.

They read the new rows in the table `fresh`, their users' earlier ones in `old`, and those of some of all the
users in `sample`. Those of the new rows' ids that are known are in `numbered_users` and `numbered_items`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.prepare.checks import cells, ids, pairing
from dist_rec.data.interactions.prepare.earlier_rows import Earlier
from dist_rec.data.read.headers import Headers
from dist_rec.data.read.workspace import Workspace


def check_new_rows(
    work: Workspace,
    headers: Headers,
    earlier: Earlier,
    given: Mapping[str, Any],
    listed_items: Callable[[], pa.Array],
) -> None:
    """Raise an error that names each kind of damage in the table `kept`.

    `given` is the `columns` key, and `listed_items` reads the ids of the update's catalogue.
    """
    earlier.load_sample()
    manifest = earlier.data.manifest
    times = "(SELECT time FROM old UNION ALL SELECT time FROM sample)"
    # A full export brings back the repeats that were merged away, and they would hide a damaged day.
    if not work.value(
        f"""CREATE TABLE fresh AS FROM kept ANTI JOIN old
        ON kept.draw = old.draw
            AND if(kept.verdict, old.verdict AND kept.time < old.time, kept.own_weight <= old.own_weight)
            AND kept.time BETWEEN (SELECT min(time) FROM {times}) AND (SELECT max(time) FROM {times})"""
    ):
        return
    missing = [
        *(cells.missing_cells(work, column, headers) for column in ("rating", "event", "timestamp")),
        cells.missing_weights(work, headers) if "weight" in manifest["headers"] else None,
    ]
    problems = [
        *(missing if any(missing) else [cells.renamed_headers(headers, manifest, given)]),
        cells.other_rating_scale(work),
        cells.other_weight_unit(work),
        cells.other_time_unit(work) or cells.times_ahead(work),
        # Each of these would also fail the checks after it, which can say less of the cause.
        ids.swapped_columns(work, earlier)
        or ids.renamed(work, earlier, "item")
        or ids.renamed(work, earlier, "user")
        or ids.unknown_items(work, earlier, listed_items)
        or pairing.shuffled(work),
    ]
    work.run("DROP TABLE fresh")
    if found := [problem for problem in problems if problem]:
        raise DistRecError(
            f"the new rows are not added: {'. Also, '.join(found)}. If they are right, give force=true"
        )
