"""From a batch of requests to their answers, through the Python API."""

from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any, cast

from dist_rec.api import ArticleRecommender, ItemRecommender, Results
from dist_rec.api.base import FEW_DENIED
from dist_rec.config import ServeConfig
from dist_rec.core.errors import DistRecError
from dist_rec.core.time_limit import OutOfTime, time_limit
from dist_rec.data.interactions.events import click_label
from dist_rec.server.live import Recommender
from dist_rec.server.schemas import Body, Event, Explain, Recommend, Related, Similar
from dist_rec.server.showing import lists_with_shown, reasons_with_shown
from dist_rec.server.warned import collected_warnings

Answer = dict[str, Any]


def batch_key(model: Recommender, request: Body) -> str | None:
    """Known users who ask under the same rules share one search, and so have the same key.

    A long `deny` list gets an index of its own, which other requests cannot share.
    """
    if not (isinstance(model, ItemRecommender) and isinstance(request, Recommend)):
        return None
    if request.history is not None or len(request.deny or ()) > FEW_DENIED:
        return None
    return request.model_dump_json(exclude={"user_id", "deny"}, exclude_unset=True)


def answer_batch(model: Recommender, requests: Sequence[Body], config: ServeConfig) -> list[Answer | None]:
    """Answer one request, or several with the same `batch_key`. None stands for one to ask again alone."""
    try:
        with time_limit(config.max_seconds), collected_warnings() as warnings:
            if len(requests) == 1:
                answers: list[Answer | None] = [_alone(model, requests[0], config.max_answer_bytes)]
            else:
                batch = cast(Sequence[Recommend], requests)
                answers = _together(cast(ItemRecommender, model), batch, config.max_answer_bytes)
    except OutOfTime:
        raise DistRecError(
            f"the model was stopped after max_seconds={config.max_seconds:g}; "
            "send a shorter history or support set, fewer queries or a smaller k"
        ) from None
    warned = {"warnings": warnings} if warnings else {}
    return [answer and {"version": model.version, **answer, **warned} for answer in answers]


def _together(model: ItemRecommender, batch: Sequence[Recommend], most_bytes: int) -> list[Answer | None]:
    """A user who asks again with another `deny` is left out. The whole batch must fit in `most_bytes`."""
    denied: dict[Any, Any] = {}
    for request in batch:
        denied.setdefault(str(request.user_id), request.deny or [])
    results = model.recommend(list(denied), exclude=denied, **batch[0].given("user_id", "deny", "show"))
    unknown = {name: list[str]() for name in denied}
    if results.unknown:  # it mixes the requests' users and items, so each one's own are looked up again
        unlisted = model._items.split(batch[0].allow or ())[1]
        for name, deny in denied.items():
            strangers = model._users.split(name)[1] + unlisted + model._items.split(deny)[1]
            unknown[name] = list(dict.fromkeys(strangers))
    lists = {name: list[dict[str, Any]]() for name in denied}
    for row in lists_with_shown(model, results.table, batch[0].show, most_bytes).to_pylist():
        lists[row["user_id"]].append(row)
    return [
        {"items": lists[name], "unknown": unknown[name]}
        if denied[name := str(request.user_id)] == (request.deny or [])
        else None
        for request in batch
    ]


def _alone(model: Recommender, request: Body, most_bytes: int) -> Answer:
    if isinstance(request, Explain):
        return _explanation(model, request, most_bytes)
    if isinstance(request, Recommend):
        results = _recommended(model, request)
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
    lists = lists_with_shown(model, results.table, request.show, most_bytes)
    return {"items": lists.to_pylist(), "unknown": results.unknown}


def _recommended(model: Recommender, request: Recommend) -> Results:
    rules, user = request.given("user_id", "history", "show"), request.user_id
    if isinstance(model, ArticleRecommender):
        if request.history is None or user is not None:
            raise DistRecError("a model of articles knows no users; give just their clicks, as history")
        return _call(model, "feed", rules | {"support": _support(request.history)})
    if request.history is None:
        return _call(model, "recommend", rules | {"users": user})
    policy = "fail" if request.unknown == "fail" else "skip"
    strangers = [] if user is None else model._users.split(user, policy)[1]
    visit = {"history": request.given()["history"], "user": user, "unknown": policy}
    results = _call(model, "recommend_new", rules | visit)
    return Results.of(results.table, strangers, results.unknown)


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
        return fields | {"drivers": drivers, "reviews": reviews}
    support = [click._asdict() for click in explained.support]
    support = reasons_with_shown(model, support, "article_id", request.show, most_bytes)
    matrices = {name: matrix.round(4).tolist() for name, matrix in explained.matrices.items()}
    return fields | {"support": support, "matrices": matrices}


def _call(model: Recommender, name: str, arguments: dict[str, Any]) -> Any:
    call: Callable[..., Any] | None = getattr(model, name, None)
    kind = "items" if isinstance(model, ItemRecommender) else "articles"
    if call is None:
        raise DistRecError(f"this is a model of {kind}, which has no {name}")
    if foreign := arguments.keys() - signature(call).parameters.keys():
        raise DistRecError(f"{min(foreign)} does not go with {name}, in a model of {kind}")
    return call(**arguments)
