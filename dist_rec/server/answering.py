"""From a batch of requests to their answers, through the Python API."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

from dist_rec.api import ArticleRecommender, ItemRecommender, Results
from dist_rec.api.base import FEW_DENIED
from dist_rec.data.events import event_key, known_weight
from dist_rec.errors import DistRecError
from dist_rec.server.describing import with_shown
from dist_rec.server.live import Recommender
from dist_rec.server.schemas import Body, Event, Explain, Recommend, Related, Similar

Answer = dict[str, Any]


def answer_all(model: Recommender, requests: Sequence[Body]) -> list[Answer | Exception]:
    """Known users who ask under the same rules share one search. Any fault stays with its own request."""
    answers: dict[int, Answer | Exception] = {}
    groups = defaultdict[str, dict[int, Recommend]](dict)
    for place, request in enumerate(requests):
        if isinstance(model, ItemRecommender) and isinstance(request, Recommend) and _can_share(request):
            groups[request.model_dump_json(exclude={"user_id", "deny"}, exclude_unset=True)][place] = request
    for group in groups.values():
        try:
            answers |= _together(model, group) if isinstance(model, ItemRecommender) else {}
        except Exception:  # each is tried alone below, and so gets its own error or its list
            continue
    for place, request in enumerate(requests):
        if place not in answers:
            try:
                answers[place] = _alone(model, request)
            except Exception as error:
                answers[place] = error
    version = {"version": model.version}
    return [
        a if isinstance(a := answers[place], Exception) else version | a for place in range(len(requests))
    ]


def _can_share(request: Recommend) -> bool:
    """A long `deny` list gets an index of its own, which other requests cannot share."""
    return request.history is None and len(request.deny or ()) <= FEW_DENIED


def _together(model: ItemRecommender, group: dict[int, Recommend]) -> dict[int, Answer]:
    """A user who asks again with another `deny` is left out."""
    denied: dict[Any, Any] = {}
    for request in group.values():
        denied.setdefault(str(request.user_id), request.deny or [])
    rules = next(iter(group.values())).given("user_id", "deny")
    results = model.recommend(list(denied), exclude=denied, **rules)
    lists, unknown = {name: list[dict[str, Any]]() for name in denied}, set(results.unknown)
    for row in results.to_list():
        lists[row["user_id"]].append(row)
    return {
        place: {"items": lists[name], "unknown": [name] if name in unknown else []}
        for place, request in group.items()
        if denied[name := str(request.user_id)] == (request.deny or [])
    }


def _alone(model: Recommender, request: Body) -> Answer:
    if isinstance(request, Explain):
        return _explanation(model, request)
    if isinstance(request, Recommend):
        results = _recommended(model, request)
    elif isinstance(request, Similar):
        of = request.one_of("items", "users", "articles")
        results = _call(model, f"similar_{of}", request.given())
    else:
        assert isinstance(request, Related)
        results = _call(model, "related" if request.text is None else "related_to_text", request.given())
    return {"items": results.to_list(), "unknown": results.unknown}


def _recommended(model: Recommender, request: Recommend) -> Results:
    rules, user = request.given("user_id", "history"), request.user_id
    if isinstance(model, ArticleRecommender):
        if request.history is None or user is not None:
            raise DistRecError("a model of articles knows no users; give just their clicks, as history")
        return _call(model, "feed", rules | {"support": dict(map(_as_click, request.history))})
    if request.history is None:
        return _call(model, "recommend", rules | {"users": user})
    policy, history = rules.pop("unknown", "popular"), request.given()["history"]
    results = _call(model, "recommend_new", rules | {"history": history, "user": user})
    if policy == "fail" and results.unknown:
        raise DistRecError(f"{len(results.unknown):,} items are unknown, such as {results.unknown[0]!r}")
    if user is None:
        return results
    strangers = model._users.unknown([str(user)], "fail" if policy == "fail" else "skip")
    return Results(results.table, strangers + results.unknown)


def _as_click(row: Any) -> tuple[Any, float]:
    """An article and its label: the row's rating, or else 0 for a dislike and 1 for any other row."""
    if not isinstance(row, Event):
        return row, 1.0
    if row.rating is not None:
        return row.item_id, float(row.rating)
    strength = (known_weight(event_key(row.event or ""), {}) or 1) * (row.weight or 1)
    return row.item_id, float(strength > 0)


def _explanation(model: Recommender, request: Explain) -> Answer:
    name, show = "explain" if request.text is None else "explain_text", request.show or []
    explained = _call(model, name, request.given("show"))
    fields, show = dict(vars(explained)), [show] if isinstance(show, str) else show
    if isinstance(model, ItemRecommender):
        drivers = with_shown(model, [driver._asdict() for driver in explained.drivers], "item_id", show)
        reviews = [r._asdict() | {"words": [word._asdict() for word in r.words]} for r in explained.reviews]
        return fields | {"drivers": drivers, "reviews": reviews}
    support = with_shown(model, [click._asdict() for click in explained.support], "article_id", show)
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
