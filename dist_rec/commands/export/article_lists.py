"""Each query's related articles, or each user's feed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from dist_rec.commands.export.job import Job
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.articles.dates import dates_by
from dist_rec.data.articles.lists import Lists
from dist_rec.data.read.files import find_inputs
from dist_rec.recommend.articles import SavedArticleEngine, queries_of
from dist_rec.storage.storage import Location

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader

ARTICLE_LISTS = pa.schema(
    {
        "query_id": pa.string(),
        "user_id": pa.string(),
        "article_id": pa.string(),
        "rank": pa.int32(),
        "score": pa.float32(),
    }
)
# A list costs a hundred pair scores or more.
_PART_LISTS = 2048
_BLOCK_LISTS = 256
_ARTICLE_COLUMNS = {"queries": "query_id", "candidates": "query_id, article_id", "feedback": "article_id"}


class ArticleLists(Job):
    inputs = ("candidates", "queries", "feedback", "allow", "deny", "exclude")
    rule_keys = ("where", "max_per", "show")
    schema = ARTICLE_LISTS
    needs_plan = True

    def check(self) -> None:
        config = self.config
        given = config.candidates or config.queries
        self.part_lists = min(self.part_lists, _PART_LISTS)
        self.block_lists = min(self.block_lists, _BLOCK_LISTS)
        if config.candidates and config.queries:
            raise DistRecError("give candidates= or queries=, not both")
        if config.split and not given:
            raise DistRecError(
                f"split={config.split} does not choose an article model's queries; give candidates=FILE"
            )
        if config.exclude and not (given or config.feedback):
            raise DistRecError("exclude= needs feedback=, or queries= or candidates= with a user_id column")
        if self.is_feed and config.older_by:
            raise DistRecError("older_by= needs a query, and a feed has none; filter by where.COLUMN.max=")
        if config.older_by:
            dates_by(replace(self.bundle).catalogue, config.older_by)
        if config.unknown == "popular":
            raise DistRecError("unknown=popular is for users' items; an unknown article is skipped, or fails")

    @property
    def is_feed(self) -> bool:
        """Feedback without queries gives each of its users a list."""
        return bool(self.config.feedback and not (self.config.queries or self.config.candidates))

    @property
    def lists(self) -> int:
        return self.bundle.sizes.items

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        name, report = ("feeds", self._read_feeds(reader)) if self.is_feed else self._read_queries(reader)
        for key, columns in _ARTICLE_COLUMNS.items():
            if getattr(self.config, key):
                self.name_unknown(reader, key, "article_id", f"SELECT unnest([{columns}]) FROM {key}_raw")
        report |= self.read_filters(reader, "article_id", self.bundle.catalogue)
        report |= self.read_exclusions(reader, "article_id", f"{name}_lists")
        reader.work.run(
            f"""CREATE TABLE requests AS SELECT l.*, coalesce(excluded, []) AS excluded
            FROM {name}_lists l LEFT JOIN exclusions USING (user_id) ORDER BY l.rowid"""
        )
        return self.keep_requests(reader), report

    def _read_feeds(self, reader: "Reader") -> dict[str, int]:
        from dist_rec.data.read.judgments import read_feeds

        assert self.config.feedback
        return read_feeds(
            reader, self.bundle.ids("items"), find_inputs(self.config.feedback, self.config.out)
        )

    def _read_queries(self, reader: "Reader") -> tuple[str, dict[str, int]]:
        """Return the name that its tables begin with, and counts to report."""
        from dist_rec.data.read.judgments import load_candidates, load_queries, read_lists

        config = self.config
        ids = self.bundle.ids("items")
        name, load = ("candidates", load_candidates) if config.candidates else ("queries", load_queries)
        if not (path := config.candidates or config.queries):
            path = str(reader.work.scratch / "every_article.parquet")
            Location.of(path).write_table(pa.table({"query_id": ids}))
        feedback = find_inputs(config.feedback, config.out) if config.feedback else []
        report = read_lists(reader, ids, name, load, find_inputs(path, config.out), feedback)
        if not (config.candidates or config.queries):
            reader.notes.clear()  # of a file that is not the user's
        if config.exclude and not reader.work.value(f"SELECT count(user_id) FROM {name}_lists"):
            raise DistRecError(f"exclude= is by user, and {path} has no user_id; use deny= for everyone")
        return name, report

    def open(self) -> None:
        config = self.config
        catalogue = self.bundle.catalogue
        dates = dates_by(catalogue, config.older_by)
        self.rules = replace(self.list_rules(catalogue), personalisation=config.personalisation, dates=dates)
        self.searching.k = max(self.searching.k, config.pool)
        self.engine = SavedArticleEngine(self.bundle, self.searching, config.pool)
        if not config.candidates:
            self.engine.sources()  # the plan leaves an approximate index for the workers

    def blocks(self, part: int) -> Iterator[pa.Table]:
        config = self.config
        ids = self.engine.ids
        for requests in self.in_blocks(self.requests(part)):
            lists = Lists.from_table(requests)
            excluded = Ragged.from_arrow(requests["excluded"])
            queries = queries_of(lists, config.k, self.rules, bool(config.candidates), excluded)
            if self.is_feed:
                queries = [query._replace(item=None) for query in queries]
                query_ids = pa.nulls(len(lists), pa.string())
            else:
                query_ids = ids.take(lists.queries)
            yield self.table_of([query_ids, requests["user_id"]], ids, self.engine.rank(queries), self.rules)
