"""An item model against the simple baselines that suit its data."""

import numpy as np
import pyarrow as pa
import torch

from dist_rec.data.interactions.histories import HISTORY_COLUMNS, SPLITS, Histories
from dist_rec.evaluation.baselines import ItemBaselines, simple_baselines
from dist_rec.evaluation.breakdown import ItemFacts, ListScores
from dist_rec.evaluation.loop import score_users
from dist_rec.evaluation.scope import what_is_a_hit
from dist_rec.models.bundle import Bundle
from dist_rec.recommend.engine import Engine
from dist_rec.recommend.items import SavedItems
from dist_rec.report.headline.summary import Headline, System, day, headline

_USER_GROUPS = {"known_users": "known users", "new_users": "new users"}
_ITEM_GROUPS = {"known_items": "known items", "new_items": "new items"}
_DESCRIPTIONS = {
    "recent_popular": "what is popular now",
    "rp3beta": "rp3beta (items that go with the user's)",
    "personal_top": "personal_top (the user's own commonest items)",
    "tifu_knn": "tifu_knn (the recent items of the user and of similar users)",
    "session_knn": "session_knn (the items of similar sessions)",
}
_YEAR = 365 * 86_400


@torch.no_grad()
def item_headline(items: SavedItems, cases: pa.Table) -> Headline:
    """`items` scores a held-out split, and `cases` are some of that split's."""
    bundle = items.bundle
    targets = bundle.targets
    split = items.scored
    assert split
    facts = ItemFacts.of(items.users, bundle.catalogue)
    has_catalogue = "catalogue_diversity" in facts.features
    own = Engine.of(items, cases)
    users = own.users.stored

    def system(name: str, description: str, engine: Engine) -> System:
        scores = ListScores(facts, split, targets)
        values = scores.add(next(score_users([engine], split, targets)))
        if has_catalogue:
            values["diversity"] = values["catalogue_diversity"]
        return System(name, description, values, float(scores.totals.is_listed.mean()), users.numbers)

    systems = [system(bundle.name, bundle.name, own)]
    baselines = ItemBaselines(items, targets)
    descriptions = _DESCRIPTIONS | ({} if bundle.sizes.dated else {"recent_popular": "what is popular"})
    for name in simple_baselines(targets):
        if name != bundle.name:
            systems.append(
                system(name, descriptions[name], baselines.engine(baselines.fitted(name), users, split))
            )
    scored = f"the {split} rows of {len(users):,} users"
    groups = _USER_GROUPS | _ITEM_GROUPS
    if targets.event_by_event:
        sessions = len(np.unique(users.numbers))
        scored = f"{len(users):,} {split} events of {sessions:,} sessions, each from those before it"
        groups = _ITEM_GROUPS
    tuning = "were tuned on the validation rows" if baselines.are_tuned else "are not tuned"
    method = (
        f"Scored on {scored}. {_dates(bundle, split)} {what_is_a_hit(targets)} "
        f"All were fitted on the training rows, and the baselines {tuning}."
    )
    alike = "their catalogue entries" if has_catalogue else "who liked them"
    return headline(systems, method, groups, f"1 minus the mean similarity of two entries, by {alike}")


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
