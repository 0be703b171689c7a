"""Users' files of queries, judgments and feedback to lists of article numbers.

Everything here needs a table `articles(article_id, article)` in the workspace. A row that names any
other article is dropped and counted.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.data.read.columns import FEEDBACK, JUDGMENTS, QUERIES, Columns
from dist_rec.data.read.headers import Headers, Misfit
from dist_rec.data.read.tables import Loaded, Reader
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.storage import Location

_HIGHEST_GRADE = 10
_PAIRS = "q.article AS query, user_id, a.article"
_BOTH_KNOWN = "JOIN articles q ON q.article_id = r.query_id JOIN articles a ON a.article_id = r.article_id"


def read_lists(
    reader: Reader,
    ids: pa.Array,
    name: str,
    load: Callable[[Reader, str, Sequence[Location]], dict[str, int]],
    files: Sequence[Location],
    feedback: Sequence[Location],
) -> dict[str, int]:
    """Create `{name}_lists` for a saved model whose articles have these `ids`; return counts to report."""
    _number_articles(reader.work, ids)
    of_feedback = load_feedback(reader, feedback)
    report = load(reader, name, files) | of_feedback
    total = group_lists(reader.work, name)
    if feedback:
        supported = reader.work.value(f"SELECT count(*) FROM {name}_lists WHERE len(support) > 0")
        report |= {
            f"of {total:,} queries have a user with feedback": supported,
            "queries have none": total - supported,
        }
        if not supported:
            reader.notes.append(unused_feedback(reader.work, feedback[0], [name]))
    return {label: count for label, count in report.items() if not label.endswith("rows read")}


def read_feeds(reader: Reader, ids: pa.Array, feedback: Sequence[Location]) -> dict[str, int]:
    """Create `feeds_lists`, with one for each user of the feedback. Their `query` means nothing."""
    _number_articles(reader.work, ids)
    report = load_feedback(reader, feedback)
    reader.work.run(
        """CREATE TABLE feeds_pairs AS
        SELECT DISTINCT 0 AS query, user_id, NULL::INT AS article, NULL::FLOAT AS label
        FROM feedback_raw WHERE user_id NOT NULL"""
    )
    users = group_lists(reader.work, "feeds")
    liking = reader.work.value("SELECT count(DISTINCT user_id) FROM feedback WHERE label > 0")
    del report["feedback rows read"]
    return report | {"users like no known article, and get the most linked ones": users - liking}


def _number_articles(work: Workspace, ids: pa.Array) -> None:
    work.append("articles", pa.table({"article_id": ids, "article": np.arange(len(ids), dtype=np.int32)}))


def unused_feedback(work: Workspace, file: Location, names: Sequence[str]) -> str:
    """The warning for feedback that no list of the tables `{name}_pairs` got."""
    asking = " UNION ".join(f"SELECT user_id FROM {name}_pairs" for name in names)
    theirs, ours = (work.value(f"SELECT min(user_id) FROM {rows}") for rows in ("feedback", f"({asking})"))
    if theirs is None:
        cause = "none of its rows names a known article"
    elif ours is None:
        cause = "the queries have no user_id"
    else:
        cause = f"it has users such as {theirs[:60]!r}, and the queries such as {ours[:60]!r}"
    return f"warning: {file} is not used, as it matches no query's user: {cause}"


def load_judgments(reader: Reader, name: str, files: Sequence[Location]) -> dict[str, int]:
    """Create `{name}_pairs(query, user_id, article, label)`. No label means 1; a repeat keeps its highest."""
    raw, headers = _load(reader, f"{name}_raw", files, JUDGMENTS)
    return keep_known_pairs(reader, raw, name) | _unlabelled(name, raw, headers)


def keep_known_pairs(reader: Reader, raw: Loaded, name: str) -> dict[str, int]:
    """The same table from rows that are in the workspace, with the columns of `JUDGMENTS`."""
    return _keep_known(reader, raw, name, f"{name}_pairs", _PAIRS, _BOTH_KNOWN)


def load_candidates(reader: Reader, name: str, files: Sequence[Location]) -> dict[str, int]:
    """The same table from pairs that need no label."""
    # An earlier export, given as candidates, has a `score` that is no label.
    raw = _load(reader, f"{name}_raw", files, JUDGMENTS.rejecting("score"))[0]
    return keep_known_pairs(reader, raw, name)


def load_queries(reader: Reader, name: str, files: Sequence[Location]) -> dict[str, int]:
    """Create `{name}_pairs` with one row, and no article, for each query and user."""
    raw = _load(reader, f"{name}_raw", files, QUERIES)[0]
    reader.work.run(f"ALTER TABLE {raw.name} ADD COLUMN label VARCHAR")
    keys = "article AS query, user_id, NULL::INT AS article"
    return _keep_known(reader, raw, name, f"{name}_pairs", keys, "JOIN articles ON article_id = query_id")


def load_feedback(reader: Reader, files: Sequence[Location]) -> dict[str, int]:
    """Create `feedback(user_id, article, label)`, which is empty if there are no files."""
    raw, headers = _load(reader, "feedback_raw", files, FEEDBACK)
    raw.refuse("user_id", "user_id IS NULL AND article_id NOT NULL", "is empty")
    report = _keep_known(
        reader, raw, "feedback", "feedback", "user_id, article", "JOIN articles USING (article_id)"
    )
    if files:
        reader.known["user_id"] = "SELECT user_id FROM feedback"
    return report | _unlabelled("feedback", raw, headers)


def _load(reader: Reader, name: str, files: Sequence[Location], columns: Columns) -> tuple[Loaded, Headers]:
    reader.known |= dict.fromkeys(["query_id", "article_id"], "SELECT article_id FROM articles")
    return reader.load(name, files, columns, _check_guessed_labels)


def _check_guessed_labels(raw: Loaded, headers: Headers) -> None:
    """A header such as `score` is taken for labels only if it holds grades, some of them positive."""
    if headers.is_guess("label"):
        label = raw.number("label")
        guessed = next(name for name in headers.used["label"] if name in headers.guessed)
        advice = f"set columns.label={guessed} to read it all the same"
        if len(headers.used["label"]) == 1:
            raw.refuse(
                "label", f"{label} % 1 <> 0 OR abs({label}) > {_HIGHEST_GRADE}", f"is no grade; {advice}"
            )
        if raw.work.value(f"SELECT max({label}) <= 0 FROM {raw.name}"):
            raise Misfit(guessed, "label", f"none of its values is above 0; {advice}")


def _keep_known(reader: Reader, raw: Loaded, name: str, table: str, keys: str, joins: str) -> dict[str, int]:
    work, label = raw.work, f"coalesce({raw.number('label')}, 1)::FLOAT"
    known = work.value(f"SELECT count(*) FROM {raw.name} r {joins}")
    if raw.files and not known and table != "feedback":
        raise DistRecError(
            f"{raw.files[0][0]}: none of its {raw.rows:,} rows names known articles only"
            + _unknown_example(raw)
        )
    kept = work.value(
        f"CREATE TABLE {table} AS SELECT {keys}, max({label}) AS label FROM {raw.name} r {joins} GROUP BY ALL"
    )
    return {
        f"{name} rows read": raw.rows,
        f"{name} rows dropped: unknown article": raw.rows - known,
        f"{name} rows dropped: repeats": known - kept,
    }


def _unknown_example(raw: Loaded) -> str:
    ids = f"(SELECT unnest([*COLUMNS('^(query|article)_id$')]) AS article_id FROM {raw.name})"
    given = raw.work.value(f"SELECT min(article_id) FROM {ids} ANTI JOIN articles USING (article_id)")
    known = raw.work.value("SELECT min(article_id) FROM articles")
    return (
        f"; it has ids such as {given[:60]!r}, and the articles such as {known[:60]!r}"
        if given and known
        else ""
    )


def _unlabelled(name: str, raw: Loaded, headers: Headers) -> dict[str, int]:
    blank = raw.work.value(f"SELECT count(*) FROM {raw.name} WHERE {raw.number('label')} IS NULL")
    return {f"{name} rows {headers.unlabelled('label')}": blank}


def group_lists(
    work: Workspace, name: str, feedback: str = "feedback", most_support: int | None = None
) -> int:
    """Create `{name}_lists`, a row for each query and user in a fixed random order; return their number.

    A support set longer than `most_support` is cut to a stretch that differs from query to query.
    """
    present, cut = "FILTER (article IS NOT NULL)", ""
    if most_support:
        first = f"(query % greatest(1, len(support) - {most_support - 1}))"
        cut = f"[{first} + 1 : {first} + {most_support}]"
    return work.value(
        f"""CREATE TABLE {name}_lists AS
        WITH lists AS (SELECT query, user_id, list(article ORDER BY article) {present} AS articles,
                              list(label ORDER BY article) {present} AS labels
                       FROM {name}_pairs GROUP BY query, user_id),
             supports AS (SELECT user_id, list(article ORDER BY article) AS support,
                                 list(label ORDER BY article) AS support_labels
                          FROM {feedback} GROUP BY user_id)
        SELECT query, user_id, coalesce(articles, []) AS articles, coalesce(labels, []) AS labels,
               coalesce(support{cut}, []) AS support, coalesce(support_labels{cut}, []) AS support_labels
        FROM lists LEFT JOIN supports USING (user_id)
        ORDER BY md5_number_lower(concat_ws(chr(31), query, user_id)), query, user_id"""
    )
