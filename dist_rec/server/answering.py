"""From a batch of requests to their answers."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any, cast

import numpy as np

from dist_rec.api import ItemRecommender, Results
from dist_rec.config import ServeConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.core.time_limit import OutOfTime, time_limit
from dist_rec.data.interactions.events import click_label
from dist_rec.recommend.query import Query
from dist_rec.search.ranking import Ranking
from dist_rec.server.live import Recommender
from dist_rec.server.schemas import Body, Complete, Event, Explain, Rank, Recommend, Related, Similar
from dist_rec.server.showing import (
    ROW_BYTES,
    AnswerTooLarge,
    lists_with_shown,
    reasons_with_shown,
    shown_bytes,
)
from dist_rec.server.warned import collected_warnings

Answer = dict[str, Any]
_RULE_FIELDS = ("allow", "deny", "popularity", "where", "max_per", "show", "new_share", "seen")


def answer_batch(
    model: Recommender, requests: Sequence[Body], config: ServeConfig
) -> Sequence[Answer | DistRecError]:
    """Answer any number of requests for an item model's lists, or one request of another kind."""
    try:
        with time_limit(config.max_seconds):
            if isinstance(model, ItemRecommender) and isinstance(requests[0], Recommend):
                return _item_lists(model, cast(Sequence[Recommend], requests), config.max_answer_bytes)
            [request] = requests
            with collected_warnings() as warnings:
                return [_answer(model, _by_python_call(model, request, config.max_answer_bytes), warnings)]
    except OutOfTime:
        raise DistRecError(
            f"the model was stopped after max_seconds={config.max_seconds:g}; "
            "send a shorter history or support set, fewer queries or a smaller k"
        ) from None


def _answer(model: Recommender, fields: Answer, warnings: list[str]) -> Answer:
    answer = {"version": model.version, **fields}
    return answer | {"warnings": warnings} if warnings else answer


def _item_lists(
    model: ItemRecommender, requests: Sequence[Recommend], most_bytes: int
) -> list[Answer | DistRecError]:
    """One call of the engine ranks for all the requests. The whole batch must fit in `most_bytes`."""
    answers: list[Answer | DistRecError] = []
    queries = []
    waiting = []  # for each query, its user and the answer that its list goes in
    for request in requests:
        user = None if request.user_id is None else str(request.user_id)
        try:
            query, unknown, warnings = _query(model, request, user)
        except OutOfTime:
            raise
        except DistRecError as error:
            answers.append(error)
            continue
        answers.append(answer := _answer(model, {"items": [], "unknown": unknown}, warnings))
        if query is not None:
            queries.append(query)
            waiting.append((user, answer))

    found = model._engine.rank(queries)
    scores = found.items.with_values(found.scores)
    names = model._items.names
    size = 0
    for number, (query, (user, answer)) in enumerate(zip(queries, waiting, strict=True)):
        items = found.items[number]
        size += (ROW_BYTES + len(user or "")) * len(items) + sum(map(len, names[items]))
        if query.rules.shown:
            size += shown_bytes(model, query.rules.shown, items)
        if size > most_bytes:
            raise AnswerTooLarge(size, most_bytes)
        own = Ranking(Ragged(items, np.array([0, len(items)])), scores[number])
        answer["items"] = Results.ranked({"user_id": [user]}, "item_id", names, own, query.rules).to_list()
    return answers


def _query(
    model: ItemRecommender, request: Recommend, user: str | None
) -> tuple[Query | None, list[str], list[str]]:
    """Return the request's query, or None if its user is skipped, then its unknown ids and its warnings."""
    policy = "fail" if request.unknown == "fail" else "skip"
    unknown = [] if user is None else model._listed_users.split(user, policy)[1]
    given = model._no_filter
    warnings: list[str] = []
    if keys := {name: value for name in _RULE_FIELDS if (value := getattr(request, name)) is not None}:
        with collected_warnings() as warnings:
            given = model._list_rules(policy, **keys)
    query: Query | None
    number = model._listed_users.find(user)
    has_only_a_profile = number is not None and number >= len(model._users)
    if request.history is not None or request.profile is not None or has_only_a_profile:
        history = request.given().get("history", [])
        with collected_warnings() as of_history:
            query, strangers = model._history_query(user, history, request.k, policy, given, request.profile)
        unknown += strangers
        warnings += of_history
    elif unknown and request.unknown == "skip":
        query = None
    else:
        query = Query(number, k=request.k, rules=given.rules, excluded=given.denied)
    return query, list(dict.fromkeys(unknown + given.unknown)), warnings


def _by_python_call(model: Recommender, request: Body, most_bytes: int) -> Answer:
    if isinstance(request, Explain):
        return _explanation(model, request, most_bytes)
    if isinstance(request, Recommend):
        if request.history is None or request.user_id is not None:
            raise DistRecError("a model of articles knows no users; give just their clicks, as history")
        arguments = request.given("user_id", "history", "show") | {"support": _support(request.history)}
        results = _call(model, "feed", arguments)
    elif isinstance(request, Rank | Complete):
        name = "rank" if isinstance(request, Rank) else "complete"
        results = _call(model, name, request.given("user_id", "show") | {"user": request.user_id})
    elif isinstance(request, Similar):
        of = request.one_of("items", "users", "articles")
        if of == "users" and request.show:
            raise DistRecError("show does not go with similar_users, since users have no catalogue")
        results = _call(model, f"similar_{of}", request.given("show"))
    else:
        assert isinstance(request, Related)
        results = _call(
            model, "related" if request.text is None else "related_to_text", request.given("show")
        )
    return {"items": lists_with_shown(model, results, request.show, most_bytes), "unknown": results.unknown}


def _support(history: Sequence[Any]) -> dict[Any, float]:
    """Each article's label: its row's rating, or else what the row's event and weight say."""
    labels = {}
    for row in history:
        if not isinstance(row, Event):
            labels[row] = 1.0
        elif row.rating is not None:
            labels[row.item_id] = float(row.rating)
        elif (label := click_label(row.event, row.weight)) is not None:
            labels[row.item_id] = label
    return labels


def _explanation(model: Recommender, request: Explain, most_bytes: int) -> Answer:
    explained = _call(model, "explain" if request.text is None else "explain_text", request.given("show"))
    fields = dict(vars(explained))
    if isinstance(model, ItemRecommender):
        drivers = [driver._asdict() for driver in explained.drivers]
        drivers = reasons_with_shown(model, drivers, "item_id", request.show, most_bytes)
        reviews = [r._asdict() | {"words": [word._asdict() for word in r.words]} for r in explained.reviews]
        earlier = [event._asdict() for event in explained.earlier]
        return fields | {"drivers": drivers, "reviews": reviews, "earlier": earlier}
    support = [click._asdict() for click in explained.support]
    support = reasons_with_shown(model, support, "article_id", request.show, most_bytes)
    matrices = {name: matrix.round(4).tolist() for name, matrix in explained.matrices.items()}
    return fields | {"support": support, "matrices": matrices}


def _call(model: Recommender, name: str, arguments: dict[str, Any]) -> Any:
    call: Callable[..., Any] | None = getattr(model, name, None)
    kind = "items" if isinstance(model, ItemRecommender) else "articles"
    if call is None:
        raise DistRecError(f"this is a model of {kind}, which has no {name}")
    if foreign := arguments.keys() - _parameters(getattr(type(model), name)):
        raise DistRecError(f"{min(foreign)} does not go with {name}, in a model of {kind}")
    return call(**arguments)


@cache
def _parameters(method: Callable[..., Any]) -> frozenset[str]:
    return frozenset(signature(method).parameters)
