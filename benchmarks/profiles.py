"""What a visitor's profile is worth, beside the bestsellers of everyone and of those who share a value.

python -m benchmarks.profiles LOG PROFILES

LOG is a Parquet file of dated rows with a `split` column, and PROFILES one of `user_id` and categories. Each
user with a profile and test rows is a visitor to a model that has none of their rows, and the figure is
NDCG@10 on their test rows. For each line of the table, the bestsellers take the window, the way of counting
and the column that do best on that line's validation rows.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import dist_rec
from benchmarks.timing import quietly

FOLDS = 5
DAYS = (7, 14, 28, 56, 112, 224, 448)
DISCOUNTS = 1 / np.log2(np.arange(10) + 2)


def ndcg(listed: list[str], wanted: set[str]) -> float:
    return DISCOUNTS[: len(listed)] @ [item in wanted for item in listed] / DISCOUNTS[: len(wanted)].sum()


def folds(log: pd.DataFrame, profiles: pd.DataFrame, split: str) -> list[tuple[pd.DataFrame, pd.Series]]:
    """Return, for each fold, the others' rows before the split and its visitors' items in the split."""
    earlier = log[log.split.isin(["train"] if split == "valid" else ["train", "valid"])]
    wanted = log[(log.split == split) & log.user_id.isin(profiles.index)].groupby("user_id").item_id.agg(set)
    wanted = wanted.sample(frac=1, random_state=0)
    parts = [wanted.iloc[fold::FOLDS] for fold in range(FOLDS)]
    return [(earlier[~earlier.user_id.isin(part.index)], part) for part in parts]


def bestseller_scores(rows: pd.DataFrame, wanted: pd.Series, profiles: pd.DataFrame) -> pd.DataFrame:
    """Return visitors x (column, days, counted). The column "" stands for everyone, who also breaks ties."""
    users, user_ids = pd.factorize(rows.user_id)
    items, item_ids = pd.factorize(rows.item_id)
    ages = (rows.timestamp.max() - rows.timestamp.to_numpy()) / 86_400
    is_latest = ~rows.sort_values("timestamp").duplicated(["user_id", "item_id"], keep="last")[rows.index]
    profiles = profiles.assign(**{"": "everyone"})
    scores = {}
    for column in profiles:
        codes = pd.Series(pd.factorize(profiles[column])[0], profiles.index)
        of_rows = codes.reindex(user_ids, fill_value=-1).to_numpy()[users]
        for days, counted in product(DAYS, ("rows", "buyers")):
            is_counted = (ages < days) & (is_latest.to_numpy() | (counted == "rows"))
            bought = items[is_counted]
            overall = np.bincount(bought, minlength=len(item_ids)) / (len(bought) + 1)
            lists = {}
            for code in codes[wanted.index].unique():
                own = bought[(of_rows[is_counted] == code) & (code >= 0)]
                counts = np.bincount(own, minlength=len(item_ids)) + overall
                top = np.argpartition(-counts, 10)[:10]
                lists[code] = item_ids[top[np.argsort(-counts[top])]].tolist()
            scores[column, days, counted] = list(map(ndcg, codes[wanted.index].map(lists), wanted))
    return pd.DataFrame(scores, wanted.index)


def our_scores(rows: pd.DataFrame, wanted: pd.Series, profiles_file: str, run: Path) -> pd.DataFrame:
    """Every item model gives a visitor the same list, so the quickest one is trained."""
    rows[["user_id", "item_id", "timestamp"]].to_parquet(file := run.with_suffix(".parquet"))
    quietly("train", "popular", f"data={file}", f"profiles={profiles_file}", "refit=false", f"out={run}")
    model = dist_rec.load(run)
    popular = model.recommend_new([]).to_pandas().item_id.tolist()
    lists = model.recommend(wanted.index, unknown="fail").to_pandas().groupby("user_id").item_id.agg(list)
    scores = {
        "popular": [ndcg(popular, items) for items in wanted],
        "profile": list(map(ndcg, lists[wanted.index], wanted)),
    }
    return pd.DataFrame(scores, wanted.index)


def main(log_file: str, profiles_file: str, scratch: Path) -> None:
    log = pd.read_parquet(log_file)
    profiles = pd.read_parquet(profiles_file).set_index("user_id")
    parts = {split: folds(log, profiles, split) for split in ("valid", "test")}
    valid, test = (pd.concat([bestseller_scores(*fold, profiles) for fold in own]) for own in parts.values())
    ours = pd.concat(
        [our_scores(*fold, profiles_file, scratch / f"run{n}") for n, fold in enumerate(parts["test"])]
    )
    groups = {"all visitors": profiles.index}
    for column in profiles:
        shares = profiles[column].value_counts(normalize=True)
        if shares.iloc[0] > 0.9:  # the overall figure is then that of this one value
            groups[f"{column} is not {shares.index[0]}"] = profiles.index[profiles[column] != shares.index[0]]
    for name, users in groups.items():
        means = valid[valid.index.isin(users)].mean()
        own = ours[ours.index.isin(users)]
        of_everyone = means.index.get_level_values(0) == ""
        print(f"{name} ({len(own):,}): NDCG@10, and what the profile's list gains over it")
        rivals = {"the list without a profile": own.popular}
        for best in means[of_everyone].idxmax(), means[~of_everyone].idxmax():
            column, days, counted = best
            rivals[f"bestsellers of {column or 'everyone'}: {counted}, {days} days"] = test[best][own.index]
        for label, scores in rivals.items():
            gain = own.profile - scores
            print(f"  {label:<50}{scores.mean():.4f}  {gain.mean():+.4f} ± {1.96 * gain.sem():.4f}")
        print(f"  {'the list with the profile':<50}{own.profile.mean():.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(*sys.argv[1:3], Path(temporary))
