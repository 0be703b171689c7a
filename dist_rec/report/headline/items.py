"""An item model against what is popular now, and against an item-to-item baseline."""

from typing import cast

import numpy as np
import pyarrow as pa
import torch

from dist_rec.data.interactions.histories import HISTORY_COLUMNS, SPLITS, Histories
from dist_rec.evaluation.breakdown import ItemFacts, ListScores
from dist_rec.evaluation.loop import score_users
from dist_rec.models.bundle import Bundle
from dist_rec.models.item_scoring import HistoryModel, ItemModel, VectorModel
from dist_rec.recommend.engine import Engine, by_history, by_vector
from dist_rec.recommend.items import SavedItems
from dist_rec.recommend.user_store import UserStore
from dist_rec.report.headline.baselines import tuned_baseline
from dist_rec.report.headline.summary import Headline, System, day, headline, spread
from dist_rec.search.torch_index import TorchIndex

_GROUPS = {
    "known_users": "known users",
    "new_users": "new users",
    "known_items": "known items",
    "new_items": "new items",
}
_YEAR = 365 * 86_400
_VALIDATION_USERS = 2000
_MOST_TUNED_ROWS = 2_000_000  # beyond these, a dozen fits in one process would take too long


def scored_users(bundle: Bundle, split: str, most: int) -> pa.Table:
    """An even sample of the users who like something in `split`, with the vectors that score it."""
    users = bundle.users(split)
    blocks = map(Histories.from_table, users.read(HISTORY_COLUMNS))
    rows = np.flatnonzero(np.concatenate([bundle.targets.wanted(block, split).lengths for block in blocks]))
    return users.take(rows[spread(len(rows), most)])


@torch.no_grad()
def item_headline(items: SavedItems, users: pa.Table) -> Headline:
    """`items` scores a held-out split, and `users` are its `scored_users`."""
    bundle = items.bundle
    split = items.scored
    assert split
    facts = ItemFacts.of(bundle.shards("users"), bundle.catalogue)
    has_catalogue = "catalogue_diversity" in facts.features

    def system(name: str, description: str, engine: Engine) -> System:
        scores = ListScores(facts, split)
        values = scores.add(next(score_users([engine], split, bundle.targets)))
        if has_catalogue:
            values["diversity"] = values["catalogue_diversity"]
        return System(name, description, values, float(scores.is_listed.mean()))

    own = bundle.manifest["name"]
    can_validate = split == "test" and bundle.manifest["data"]["positives"]["valid"] > 0
    is_tuned = can_validate and bundle.sizes.rows <= _MOST_TUNED_ROWS
    validation = scored_users(bundle, "valid", _VALIDATION_USERS) if is_tuned else None
    systems = [system(own, own, Engine.of(items, users))]
    popular = "what is popular now" if bundle.sizes.dated else "what is popular"
    for name, description in ("recent_popular", popular), ("rp3beta", "rp3beta, an item-to-item baseline"):
        if name != own:
            model = _tuned(name, bundle, validation)
            systems.append(system(name, description, _engine(model, users, items.last_split, split)))
    tuning = "were tuned on the validation rows" if is_tuned else "are not tuned"
    method = (
        f"Scored on the {split} rows of {len(users):,} users. {_dates(bundle, split)} "
        f"All were fitted on the training rows, and the baselines {tuning}."
    )
    alike = "their catalogue entries" if has_catalogue else "who liked them"
    return headline(systems, method, _GROUPS, f"1 minus the mean similarity of two entries, by {alike}")


def _tuned(name: str, bundle: Bundle, users: pa.Table | None) -> ItemModel:
    if users is None:
        return tuned_baseline(name, bundle, None)

    def validate(model: ItemModel) -> float:
        engine = _engine(model, users, "train", "valid")
        return next(score_users([engine], "valid", bundle.targets)).values["ndcg"].mean()

    return tuned_baseline(name, bundle, validate)


def _engine(model: ItemModel, users: pa.Table, last_split: str, split: str) -> Engine:
    """Make the engine of a baseline, which is not saved."""
    vectors = model.user_vectors(Histories.from_table(users).through(last_split))
    store = UserStore.of(users, last_split, split, vectors)
    if model.has_vectors:
        return Engine(by_vector(TorchIndex(cast(VectorModel, model).item_matrix())), store)
    return Engine(by_history(cast(HistoryModel, model)), store)


def _dates(bundle: Bundle, split: str) -> str:
    """When the scored rows are from, and whether they all follow the training rows."""
    first, last = np.full(len(SPLITS), np.nan), np.full(len(SPLITS), np.nan)
    for users in map(Histories.from_table, bundle.shards("users").read(HISTORY_COLUMNS)):
        np.fmin.at(first, users.splits, users.times)
        np.fmax.at(last, users.splits, users.times)
    scored, train = SPLITS[split], SPLITS["train"]
    if not (first[scored] > _YEAR and last[train] > _YEAR):  # missing, or only an order
        if bundle.query_rows.test != "train" or bundle.options["split_by"] in ("time", "leave_last_out"):
            return "They are each user's latest."
        return "The rows have no dates, so this may not show how well later rows are predicted."
    dates = f"They run from {day(first[scored])} to {day(last[scored])}"
    if first[scored] >= last[train]:
        return f"{dates}, and the training rows from {day(first[train])} to {day(last[train])}."
    if bundle.query_rows.test != "train":
        return f"{dates}, and are each user's latest."
    advice = "To see how well later rows are predicted, train with split_by=time."
    return f"{dates}, and are mixed with the training rows. {advice}"
