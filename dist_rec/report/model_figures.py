"""The parts of a report that come from running its models."""

import torch

from dist_rec.config import RunOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.observer import Observer
from dist_rec.data.prepared import Prepared
from dist_rec.evaluation.items import DEPTH
from dist_rec.evaluation.sampling import sampled_cases, spread
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.articles import SavedArticleEngine
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.searching import Searching
from dist_rec.report.audience import Audience
from dist_rec.report.cases import article_cases, item_cases
from dist_rec.report.figures import Figure, ReportPage
from dist_rec.report.headline.articles import HeldOutLists, article_headline
from dist_rec.report.headline.examples import article_lists, item_lists
from dist_rec.report.headline.items import item_headline
from dist_rec.report.headline.summary import Headline
from dist_rec.report.training_data import training_data
from dist_rec.storage.manifest import holds
from dist_rec.storage.storage import Location

_EXAMPLE_USERS = 1000  # that the examples of a model without held-out rows are picked from


def add_model_figures(
    page: ReportPage,
    runs: dict[str, Location],
    data: str | None,
    sample: int,
    device: torch.device,
    observer: Observer,
) -> None:
    """The headline is of the first model. The case studies are a paper's own model's, or else that one's."""
    audience, cases = Audience(sample), list[Figure]()
    best = next(iter(runs))
    studied = next((name for name in ("tafa", "polar") if name in runs), best)
    for done, (name, folder) in enumerate(runs.items()):
        observer.on_progress("analysing models", done, len(runs))
        served = Bundle.open(folder)
        bundle, searching = served.tested() or served, Searching("auto", RunOptions.recall, DEPTH, device)
        if bundle.kind == "reviews":
            saved = SavedItems(bundle, searching, scored=_held_out_split(bundle))
            audience.add(name, saved)
            texts = (
                _texts(page, saved, _unless_only_of(served, bundle, data))
                if name in (best, studied)
                else None
            )
            if name == best:
                _open_with(page, _of_items(saved, texts, sample), served, bundle)
            if name == studied and not saved.model.learns_users and (texts or not saved.model.reads_text):
                cases = item_cases(SavedItems(bundle, searching), texts)
        elif name in (best, studied):
            articles = SavedArticleEngine(bundle, searching, RunOptions.pool)
            if name == best:
                _open_with(page, _of_articles(articles, sample), served, bundle)
            if name == studied:
                cases = article_cases(articles, sample)
    page.figures += (audience.figures() if audience.summary else []) + cases


def _held_out_split(bundle: Bundle) -> str | None:
    splits = ("test", "valid") if bundle.is_as_tested else ()
    return next((split for split in splits if bundle.manifest["data"]["positives"][split]), None)


def _unless_only_of(served: Bundle, tested: Bundle, path: str | None) -> str | None:
    """`data=` may name an update's data. The tested model then looks for its own where training left it."""
    if not (path and holds(folder := Location.of(path), "prepared")):
        return path
    given = Prepared.open(folder).manifest["fingerprint"]
    of_served, of_tested = (bundle.manifest["data"]["fingerprint"] for bundle in (served, tested))
    return None if given == of_served != of_tested else path


def _texts(page: ReportPage, saved: SavedItems, path: str | None) -> Prepared | None:
    """The prepared data, if the model reads reviews and they can be found."""
    if saved.model.learns_users or not saved.model.reads_text:
        return None
    try:
        return training_data(saved.bundle, path)
    except DistRecError as error:
        if path:
            raise
        page.missing.append(f"explanations, because {error}.")
        return None


def _of_items(saved: SavedItems, texts: Prepared | None, sample: int) -> Headline:
    targets = saved.bundle.targets
    if saved.scored and len(users := sampled_cases(saved.bundle, saved.scored, targets, sample)):
        found = item_headline(saved, users)
    else:
        users = saved.users.take(spread(saved.users.rows, _EXAMPLE_USERS))
        found = Headline()
    # The prepared data has the texts of whole sessions, and a case is a part of one.
    found.figures += item_lists(saved, users, None if targets.event_by_event else texts)
    return found


def _of_articles(engine: SavedArticleEngine, sample: int) -> Headline:
    if not (split := _held_out_split(engine.bundle)):
        return Headline()
    held_out = HeldOutLists(engine, split, sample)
    ranking = held_out.by_model()
    found = article_headline(held_out, ranking)
    found.figures += article_lists(engine, held_out.lists, ranking, split)
    return found


def _open_with(page: ReportPage, headline: Headline, served: Bundle, scored: Bundle) -> None:
    page.answer = headline.answer
    page.method = headline.method
    page.figures[:0] = headline.figures
    if not headline.answer and scored.is_as_tested:
        page.answer = ["This model has no held-out rows, so it cannot be set against a baseline."]
    elif not headline.answer:
        page.answer = ["Train this model again to see it beside baselines."]
        page.method = "It was refitted or updated, and the model that was tested is not kept with it."
    elif scored is not served:
        page.method += " This is the model as it was tested, before it was refitted or updated for serving."
