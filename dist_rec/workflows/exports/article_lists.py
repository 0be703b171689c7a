"""Each query's related articles."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pyarrow as pa

from dist_rec.data.lists import Lists
from dist_rec.data.ragged import Ragged
from dist_rec.data.read.files import find_inputs
from dist_rec.errors import DistRecError
from dist_rec.io.storage import Location
from dist_rec.retrieval.rules import ListRules
from dist_rec.serving.articles import ARTICLE_LISTS, ArticleServer
from dist_rec.workflows.exports.job import Job

if TYPE_CHECKING:
    from dist_rec.data.read.tables import Reader

_PART_LISTS, _BLOCK_LISTS = 2048, 256  # a list costs a hundred pair scores or more


class ArticleLists(Job):
    inputs = ("candidates", "queries", "feedback", "allow", "deny", "exclude")
    rule_keys = ("where", "max_per", "show")
    schema = ARTICLE_LISTS
    needs_plan = True

    def check(self) -> None:
        config, given = self.config, self.config.candidates or self.config.queries
        self.part_lists, self.block_lists = (
            min(self.part_lists, _PART_LISTS),
            min(self.block_lists, _BLOCK_LISTS),
        )
        if config.candidates and config.queries:
            raise DistRecError("give candidates= or queries=, not both")
        if config.split and not given:
            raise DistRecError(
                f"split={config.split} does not choose an article model's queries; give candidates=FILE"
            )
        if (config.feedback or config.exclude) and not given:
            key = "feedback" if config.feedback else "exclude"
            raise DistRecError(f"{key}= needs queries= or candidates= with a user_id column")
        if config.unknown == "popular":
            raise DistRecError("unknown=popular is for users' items; an unknown article is skipped, or fails")

    @property
    def lists(self) -> int:
        return self.bundle.sizes.items

    def read(self, reader: "Reader") -> tuple[int, dict[str, int]]:
        from dist_rec.data.read.judgments import load_candidates, load_queries, read_lists

        config, ids = self.config, self.bundle.ids("items")
        name, load = ("candidates", load_candidates) if config.candidates else ("queries", load_queries)
        if not (path := config.candidates or config.queries):
            path = str(reader.work.scratch / "every_article.parquet")
            Location.of(path).write_table(pa.table({"query_id": ids}))
        feedback = find_inputs(config.feedback, config.out) if config.feedback else []
        report = read_lists(reader, ids, name, load, find_inputs(path, config.out), feedback)
        if not (config.candidates or config.queries):
            reader.notes.clear()  # of a file that is not the user's
        if config.unknown == "fail" and (count := report[f"{name} rows dropped: unknown article"]):
            raise DistRecError(
                f"{path}: {count:,} rows name an unknown article, and unknown=fail{reader.misspelled}"
            )
        if config.exclude and not reader.work.value(f"SELECT count(user_id) FROM {name}_lists"):
            raise DistRecError(f"exclude= is by user, and {path} has no user_id; use deny= for everyone")
        report |= self.read_filters(reader, "article_id", self.bundle.catalogue)
        report |= self.read_exclusions(reader, "article_id", f"{name}_lists")
        reader.work.run(
            f"""CREATE TABLE requests AS SELECT l.*, coalesce(excluded, []) AS excluded
            FROM {name}_lists l LEFT JOIN exclusions USING (user_id) ORDER BY l.rowid"""
        )
        return self.keep_requests(reader, "requests"), report

    def open(self) -> None:
        self.rules = ListRules.of(self.bundle.catalogue, self.config)
        self.searching.k = max(self.searching.k, self.config.pool)
        self.server, self.eligible = (
            ArticleServer(self.bundle, self.searching, self.config.pool),
            self.allowed(),
        )
        self.stages = [] if self.config.candidates else self.server.stages(self.eligible)

    def blocks(self, part: int) -> Iterator[pa.Table]:
        server, k = self.server, self.config.k
        for requests in self.in_blocks(self.requests(part)):
            lists, excluded = Lists.from_table(requests), Ragged.from_arrow(requests["excluded"])
            if self.config.candidates:
                found = server.rank(lists, self.eligible, excluded, k, quotas=self.rules.quotas)
            else:
                found = server.search(lists, self.stages, excluded, k, quotas=self.rules.quotas)
            yield server.listed(server.ids.take(lists.queries), requests["user_id"], found, self.rules)
