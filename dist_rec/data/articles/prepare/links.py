"""Where the training links come from: train.*, a column of references, or the users' feedback."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.prepare.column_types import list_entries
from dist_rec.data.read.cells import filled
from dist_rec.data.read.columns import JUDGMENTS
from dist_rec.data.read.judgments import keep_known_pairs, load_judgments
from dist_rec.data.read.spellings import match_known
from dist_rec.data.read.tables import Loaded, Reader
from dist_rec.data.read.workspace import Workspace
from dist_rec.storage.storage import Location

NO_LINKS = "the articles have no links, so models learn from their text alone"
_SEPARATORS = ("\n", "|", ";", ",")  # the first that a cell holds divides it
_BLOCK_ARTICLES = 2**14
_LINKS_OF_A_LIKE = 3


def reads_references(reader: Reader, tables: Mapping[str, Sequence[Location]]) -> bool:
    """Beside a train.* file, only if the user names the column."""
    return "train" not in tables or reader.options.columns.get("references") is not None


def load_links(reader: Reader, tables: Mapping[str, Sequence[Location]]) -> dict[str, int]:
    """Create `train_pairs`, which is empty if nothing links the articles.

    It needs the tables `articles_raw`, `articles` and `feedback`.
    """
    work, report = reader.work, load_judgments(reader, "train", tables.get("train", []))
    if reads_references(reader, tables) and "references" in reader.seen.used:
        report |= _load_references(reader, tables["articles"][0])
        work.run(
            """INSERT INTO train_pairs BY NAME
            FROM references_pairs ANTI JOIN train_pairs USING (query, article)"""
        )
    if "train" not in tables and not work.value("SELECT count(*) FROM train_pairs WHERE query <> article"):
        report["links made of two articles that one user liked"] = _link_likes(work)
    return report


def _load_references(reader: Reader, file: Location) -> dict[str, int]:
    work, header = reader.work, reader.seen.used["references"][0]
    schema = pa.schema(dict.fromkeys(JUDGMENTS.names, pa.string()))
    work.append("references_raw", schema.empty_table())
    work.run(
        f"""CREATE TABLE citing AS
        SELECT article_id, "references", trim("references") IN (SELECT article_id FROM articles) AS is_one_id
        FROM articles_raw WHERE article_id NOT NULL AND {filled("references")}"""
    )
    for block in work.blocks("citing", _BLOCK_ARTICLES):
        rows = [
            {"query_id": query, "article_id": cited}
            for query, cell, is_one_id in zip(*block.to_pydict().values(), strict=True)
            for cited in ([cell.strip()] if is_one_id else cited_ids(cell))
        ]
        work.append("references_raw", pa.Table.from_pylist(rows, schema))
    known = "SELECT article_id FROM articles"
    source = f"{file}, column {header}"
    if note := match_known(work, "references_raw", "article_id", known, source=source):
        reader.notes.append(f"{source}: {note}; they are read as the known ones")
    rows_read = work.value("SELECT count(*) FROM references_raw")
    if rows_read and not work.value(f"SELECT count(*) FROM references_raw WHERE article_id IN ({known})"):
        cited = work.value("SELECT min(article_id) FROM references_raw")[:60]
        problem = f"{file}: its column {header} names none of its articles, but ids such as {cited!r}"
        if reader.options.columns.get("references") is not None:
            raise DistRecError(problem)
        reader.notes.append(f"warning: {problem}")
        work.run("CREATE TABLE references_pairs AS FROM train_pairs LIMIT 0")
        return {}
    return keep_known_pairs(
        reader, Loaded(work, "references_raw", [(file, rows_read)] if rows_read else []), "references"
    )


def cited_ids(cell: str) -> list[str]:
    """The ids of a list in brackets, or of text with separators or spaces between them."""
    if re.fullmatch(r"(?s)\s*\[.*\]\s*", cell):
        entries = list(list_entries(cell.strip()))
    else:
        entries = cell.split(next((mark for mark in _SEPARATORS if mark in cell.strip()), None))
    return [entry.strip() for entry in entries if entry.strip()]


def _link_likes(work: Workspace) -> int:
    """Each user's liked articles stand in a random ring, and every fourth links to the next three."""
    return work.value(
        f"""INSERT INTO train_pairs BY NAME
        WITH likes AS (
            SELECT user_id, article, count(*) OVER (PARTITION BY user_id) AS size, row_number() OVER (
                PARTITION BY user_id ORDER BY md5_number_lower(concat_ws(' ', user_id, article))) - 1 AS place
            FROM feedback WHERE label > 0)
        SELECT asked.article AS query, asked.user_id, linked.article, 1 AS label
        FROM likes asked CROSS JOIN range(1, {_LINKS_OF_A_LIKE + 1}) AS steps(step)
        JOIN likes linked
          ON linked.user_id = asked.user_id AND linked.place = (asked.place + step) % asked.size
        WHERE asked.place % {_LINKS_OF_A_LIKE + 1} = 0 AND step < asked.size"""
    )


def link_each_to_itself(work: Workspace) -> None:
    """The training lists of articles without links. A model learns to match one part of a text to another."""
    work.run("INSERT INTO train_pairs BY NAME SELECT article AS query, article, 1 AS label FROM articles")
