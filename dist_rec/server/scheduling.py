"""Which lane a request takes, by what it is likely to cost, and the limits of each lane."""

from collections.abc import Iterable
from typing import Any

from dist_rec.api import ArticleRecommender
from dist_rec.config import ServeConfig
from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.table import plain_name
from dist_rec.server.answering import Answer
from dist_rec.server.lanes import AnswerBatch, Lane
from dist_rec.server.live import Recommender
from dist_rec.server.schemas import (
    Body,
    Event,
    Explain,
    ListBody,
    PersonalBody,
    Rank,
    Recommend,
    Related,
    Similar,
)

_QUICK_WAIT = 2.0  # seconds, after which a caller has most likely given up
_QUICK_TURN = 10.0  # seconds, which leaves room for a kernel that is compiled on first use
MOST_PAIRS = 1_000_000  # the scores of a list's pairs are in memory at once
_CANDIDATES_UNDER_QUOTAS = 4  # about so many are scored for each place of a list with `max_per`
# Up to each of these, a request costs at most about ten times what the plainest one does.
_FEW_ENTRIES = 1000
_FEW_PLACES_UNDER_QUOTAS = 50  # each place may take a search of its own
_FEW_PAIRS = 1000
_FEW_HISTORY_ROWS = 200
_FEW_TEXTS = 10
_FEW_CHARACTERS = 5000
_FEW_RULE_VALUES = 1000


class Scheduler:
    """It has one lane for ordinary lists, one for costly lists and one for explanations."""

    def __init__(self, answer_batch: AnswerBatch, config: ServeConfig) -> None:
        self._quick = Lane(answer_batch, config.max_waiting, _QUICK_WAIT, _QUICK_TURN)
        # The slow lanes together leave half of the server's places to the quick one.
        places = max(1, config.max_waiting // 4)
        self._costly = Lane(answer_batch, places, config.max_seconds, 2 * config.max_seconds)
        self._explanations = Lane(answer_batch, places, config.max_seconds, 2 * config.max_seconds)
        self._lanes = self._quick, self._costly, self._explanations

    @property
    def stalled_seconds(self) -> float:
        return max(lane.stalled_seconds for lane in self._lanes)

    async def answer(self, model: Recommender, request: Body) -> Answer:
        if isinstance(request, Explain):
            return await self._explanations.answer(request, False)
        assert isinstance(request, ListBody | Rank)
        pairs = 0 if isinstance(request, Rank) else _support_pairs(model, request)
        if pairs > MOST_PAIRS:
            raise DistRecError(
                f"queries x candidates x support articles is {pairs:,}, and the limit is {MOST_PAIRS:,}; "
                "send fewer queries at once, a smaller k or a smaller support set"
            )
        is_item_list = isinstance(request, Recommend) and not isinstance(model, ArticleRecommender)
        if pairs <= _FEW_PAIRS and not _is_costly(model, request):
            return await self._quick.answer(request, is_item_list)
        # One long history may need most of the time that a turn is given.
        return await self._costly.answer(request, is_item_list and not getattr(request, "history", None))

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()


def _support_pairs(model: Recommender, request: ListBody) -> int:
    """A model of articles scores each candidate against each support article."""
    if not isinstance(model, ArticleRecommender):
        return 0
    support = getattr(request, "support", None) or getattr(request, "history", None) or ()
    return _count_lists(request) * _count_candidates(model, request) * len(support)


def _count_candidates(model: ArticleRecommender, request: ListBody) -> int:
    if isinstance(request, Related) and request.candidates is not None:
        return len(request.candidates)
    depth = request.k * _CANDIDATES_UNDER_QUOTAS if request.max_per else request.k
    return min(max(depth, model._engine.pool), len(model._engine.ids))


def _count_lists(request: ListBody | Rank) -> int:
    if isinstance(request, Similar):
        return _count_values([request.items or request.users or request.articles])
    return _count_values([request.articles]) if isinstance(request, Related) else 1


def _is_costly(model: Recommender, request: ListBody | Rank) -> bool:
    lists = _count_lists(request)
    if isinstance(request, Rank):
        places = entries = len(request.items)
    else:
        places = request.k
        entries = _count_candidates(model, request) if isinstance(model, ArticleRecommender) else places
    history = (request.history or []) if isinstance(request, PersonalBody) else []
    texts = [row.text for row in history if isinstance(row, Event) and row.text]
    if isinstance(request, Related) and request.text:
        texts = [request.text]
    return bool(
        lists * entries > _FEW_ENTRIES
        or (request.max_per and lists * places > _FEW_PLACES_UNDER_QUOTAS)
        or len(history) > _FEW_HISTORY_ROWS
        or len(getattr(request, "cart", ())) > _FEW_HISTORY_ROWS
        or len(texts) > _FEW_TEXTS
        or sum(map(len, texts)) > _FEW_CHARACTERS
        or max(_count_values([rule]) for rule in (request.allow, request.deny, request.where))
        > _FEW_RULE_VALUES
        or (request.where and _filters_by_text(model, request.where))
    )


def _filters_by_text(model: Recommender, where: Iterable[str]) -> bool:
    """A value that no item has is compared with the known ones, which is slow if they are long."""
    texts = tuple(map(plain_name, model._bundle.catalogue.named("text")))
    return any(plain_name(key).startswith(texts) for key in where)


def _count_values(values: Iterable[Any]) -> int:
    """Count the values in single ones, in lists and in mappings of those."""
    count = 0
    for value in values:
        if isinstance(value, dict):
            count += _count_values(value.values())
        else:
            count += len(value) if isinstance(value, list) else 1
    return count
