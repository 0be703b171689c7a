"""`update` of models of reviews, on a generated log."""

import json
import random
import shutil
from functools import partial
from pathlib import Path
from zlib import crc32

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec import DistRecError, fit, load
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests import taproom
from tests.helpers import (
    FIXTURES,
    SMALL_RANK,
    manifest,
    run,
    run_until_killed,
    saved_items,
    saved_users,
    snapshot,
    weights,
    write_csv,
)
from tests.taproom import DAY, beer

LOG = sorted(taproom.log(700), key=lambda row: row["timestamp"])
OLD, NEW, LATER = (
    [row for row in LOG if a <= (row["timestamp"] - 1.7e9) / DAY < b]
    for a, b in ((0, 72), (72, 86), (86, 90))
)
SMALL = {"dim": 16, "sequence_dim": 16, "catalogue_dim": 8, "dropout": 0.1}


@pytest.fixture(scope="module")
def stale(tmp_path_factory):
    # It keeps its last epoch, so that its lists rest on vectors that an update can ruin.
    settings = {
        "epochs": 5,
        "validate_every": 5,
        "lr": 0.02,
        "batch_size": 64,
        "device": "cpu",
        "model": SMALL,
    }
    return fit("tafa_next", OLD, items=taproom.catalogue(), out=tmp_path_factory.mktemp("stale"), **settings)


def copy_of(model, folder):
    return shutil.copytree(Path(model.path).parent, folder, ignore=shutil.ignore_patterns("checkpoints"))


@pytest.fixture(scope="module")
def updated(stale, tmp_path_factory):
    return load(copy_of(stale, tmp_path_factory.mktemp("updated") / "run")).update(NEW)


@pytest.fixture
def own(updated, tmp_path):
    """A RUN that a test may change. It was moved, and its data with it."""
    return copy_of(updated, tmp_path / "run")


@pytest.fixture
def ease(tmp_path):
    return fit("ease", OLD, out=tmp_path / "ease", model={"l2": 30})


def listed(results):
    return results.table["item_id"].to_pylist()


def hit_rate(model):
    liked = {(row["user_id"], row["item_id"]) for row in LATER if row["rating"] > 3}
    found = model.recommend(sorted({user for user, _ in liked}), 10).to_list()
    return len(liked & {(row["user_id"], row["item_id"]) for row in found}) / len(liked)


def history_of(model, user):
    users = saved_users(model.path).filter(pc.field("user_id") == user).to_pylist()
    ids = saved_items(model.path)["item_id"].to_pylist()
    return [ids[item] for one in users for item in one["items"]]


def test_an_update_serves_the_new_rows_and_beats_the_stale_model(stale, updated):
    assert hit_rate(updated) > 1.1 * hit_rate(stale)
    for row in NEW[::40]:
        assert row["item_id"] not in listed(updated.recommend(row["user_id"], 1000))
    user = NEW[-1]["user_id"]
    rows = [row for row in OLD + NEW if row["user_id"] == user]
    assert listed(updated.recommend_new(rows)) == listed(updated.recommend(user))


def test_it_first_scores_the_served_version_on_the_new_rows(stale, updated):
    [record] = json.loads((Path(updated.path).parent / "updates.json").read_text())
    wanted = {}
    for row in NEW:
        if row["rating"] > 3:
            wanted.setdefault(row["user_id"], set()).add(row["item_id"])
    recalls = [
        len(items & set(listed(stale.recommend(user, 20)))) / len(items)
        for user, items in list(wanted.items())
    ]
    assert record["served"]["recall@20"]["mean"] == pytest.approx(np.mean(recalls), abs=3e-3)
    assert (record["new_rows"], record["from_version"], record["version"]) == (
        len(NEW),
        stale.version,
        updated.version,
    )
    assert record["validation"]["new_rows"]["users"] == len({*wanted} & {row["user_id"] for row in OLD}) // 10


def test_the_validating_rows_reach_no_statistic_until_the_next_update(updated, own):
    def fitted_likes(model):
        return torch.expm1(weights(model.path)["statistics.popularity"].double()).sum().round()

    data = Bundle.open(Location.of(own)).prepared
    held_out = manifest(Path(data.uri))["positives"]["valid"]
    likes = sum(row["rating"] > 3 for row in OLD + NEW)
    assert (
        data.parent == Location.of(own / "data")
        and held_out > 20
        and fitted_likes(updated) == likes - held_out
    )
    assert (
        fitted_likes(load(own).update([NEW[0] | {"user_id": "one more", "rating": 5}], epochs=0)) == likes + 1
    )


def test_the_same_rows_again_or_none_change_nothing(own, tmp_path, capsys):
    before, empty = snapshot(own), tmp_path / "empty.csv"
    empty.write_text("user_id,item_id,rating,timestamp\n")
    for file in write_csv(tmp_path / "again.csv", OLD[:50] + NEW), empty:
        run("update", f"run={own}", f"data={file}")
        assert "nothing changes" in capsys.readouterr().err and snapshot(own) == before


def test_late_rows_find_their_place_and_new_items_are_served_without_training(own, updated):
    user = NEW[0]["user_id"]
    late = {"user_id": user, "item_id": "unlisted", "rating": 5, "timestamp": 1.6e9}
    entries = [
        {"item_id": "cider-fresh", "style": "cider"},
        {"item_id": beer("stout", 0, 0), "style": "gone"},
    ]
    model = load(own).update([late], items=entries, epochs=0)
    assert history_of(model, user) == ["unlisted", *history_of(updated, user)]
    assert "cider-fresh" in listed(model.recommend_new([beer("cider", n, 0) for n in range(3)], 40))
    assert listed(model.recommend("stranger", where={"style": "gone"})) == [beer("stout", 0, 0)]
    before, after = weights(updated.path), weights(model.path)
    for name in "free.weight", "from_catalogue", "sequence.gaps", "reranker.means", "blend":
        had_rows = before["statistics.has_rows"] if name == "free.weight" else slice(None)
        assert torch.equal(after[name][: len(before[name])][had_rows], before[name][had_rows])


def test_a_model_that_validates_clearly_worse_is_not_published(own, tmp_path, refused):
    version, file = load(own).version, write_csv(tmp_path / "later.csv", LATER[:150])
    assert "is not published: on " in refused("update", f"run={own}", f"data={file}", "lr=5")
    assert load(own).version == version and len(list(own.glob("data/0*"))) == 1
    run("update", f"run={own}", f"data={file}", "lr=5", "force=true")
    assert load(own).version != version
    assert [record["version"] is None for record in json.loads((own / "updates.json").read_text())] == [
        False,
        True,
        False,
    ]


def test_a_flood_of_random_rows_is_not_published(ease):
    rng, ids = random.Random(0), [row["item_id"] for row in taproom.catalogue()]
    flood = [
        NEW[0] | {"user_id": f"bot{n // 100}", "item_id": rng.choice(ids), "rating": 5} for n in range(40_000)
    ]
    with pytest.raises(DistRecError, match="not added: their items seem shuffled"):
        ease.update(flood)


def test_a_model_that_cannot_train_on_says_so_and_equals_a_new_fit(ease, capsys):
    few = NEW[:150]
    model, fresh = ease.update(few), fit("ease", OLD + few, refit=True, model={"l2": 30})
    assert "ease cannot train on from its last weights" in capsys.readouterr().err
    scores = [one.recommend(few[0]["user_id"]).table["score"].to_pylist() for one in (model, fresh)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_the_last_versions_are_kept_with_their_data_and_a_way_back(ease, refused):
    folder, names = Path(ease.path).parent, []
    for start in range(0, 90, 30):
        names.append(ease.update(NEW[start : start + 30]).version)
    assert manifest(folder / "model")["versions"] == names and len(list(folder.glob("data/0*"))) == 3
    assert ease.update(version="previous").version == names[1]
    assert "keeps" in refused("update", f"run={folder}", f"version={ease.version}")
    again = ease.update(NEW[60:90])  # the version that was gone back to lacks these
    assert manifest(folder / "model")["versions"] == [*names[:2], again.version]
    assert (
        ease.update(version="previous").version == ease.update(keep=1, discard_rows=True).version == names[1]
    )
    assert [len(list(folder.glob(f"{name}/0*"))) for name in ("model/versions", "data")] == [1, 1]
    run("evaluate", f"run={folder}")  # which scores the tested model
    assert fit("ease", OLD, out=folder, model={"l2": 30}).version == names[1]


def test_a_kill_leaves_the_old_version_serving(ease, tmp_path):
    folder, words = (
        Path(ease.path).parent,
        ["update", f"run={ease.path}", f"data={write_csv(tmp_path / 'new.csv', NEW[:99])}"],
    )
    run_until_killed("dist_rec.training.saving:_stored_folders", True, *words)
    assert load(folder).version == ease.version
    run(*words)
    assert len(list((folder / "model/versions").iterdir())) == 2 and len(list(folder.glob("data/0*"))) == 1


def test_a_removed_user_or_item_leaves_no_row(own):
    user, item = NEW[0]["user_id"], beer("lager", 0, 0)
    model = load(own).update(
        [LATER[0] | {"user_id": user}], remove_users=[user, "nobody"], remove_items=[item], keep=1
    )
    assert model.recommend(user).unknown == [user]
    [data] = (own / "data").iterdir()
    users, ids = (
        pq.read_table(data / "users").to_pylist(),
        pq.read_table(data / "items.parquet")["item_id"].to_pylist(),
    )
    kept = {
        (row["user_id"], row["item_id"])
        for row in OLD + NEW
        if user != row["user_id"] and item != row["item_id"]
    }
    assert {(row["user_id"], ids[number]) for row in users for number in row["items"]} == kept
    assert not weights(model.path)["in_sequence.weight"][ids.index(item)].any()
    assert len(list((own / "model/versions").iterdir())) == 1


@pytest.mark.parametrize("name", ["tafa_rank", "tafa"])
def test_a_model_of_the_release_takes_rows_with_text(name, tmp_path, refused):
    folder = shutil.copytree(FIXTURES / "v1" / name, tmp_path / "run")
    rows = [
        {"user_id": user, "item_id": "new", "rating": 5, "text": "theremin swing"} for user in ("ann", "bob")
    ]
    assert "prepared=" in refused("update", f"run={folder}", f"data={write_csv(tmp_path / 'new.csv', rows)}")
    model = load(folder, device="cpu").update(rows, prepared=FIXTURES / "v1/reviews")
    assert not model.recommend("ann").unknown and model.explain("ann", "jazz-01").drivers[0].item_id == "new"
    if name == "tafa_rank":
        before, after = (weights(one)["text.words"] for one in (FIXTURES / "v1" / name, folder))
        assert torch.equal(after[:-1], before) and len(after) == len(before) + 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sampled_tables_train_on_and_keep_their_text_space(device, catalogued, reviews_file, tmp_path):
    words = *SMALL_RANK, "model.sequence_dim=16", "model.negatives=16", "refit=false", "epochs=1"
    run("train", "tafa_next", f"data={catalogued}", f"out={tmp_path}", *words)
    before = weights(tmp_path)
    rows = [
        row | {"user_id": str(crc32(row["user_id"].encode()))}
        for row in pq.read_table(reviews_file)[:200].to_pylist()
    ]
    load(tmp_path, device=device).update(rows)
    after = weights(tmp_path)
    assert torch.equal(before["text.words"], after["text.words"])
    assert 0 < (before["free.weight"] - after["free.weight"]).abs().max() < 0.2


def test_keys_that_do_not_fit_are_refused(ease, trained, trained_polar, refused, reviews_file):
    assert "give data=" in refused("update", f"run={ease.path}")
    assert "never changes" in refused(
        "update", f"run={ease.path}/versions/{ease.version}", "version=previous"
    )
    assert "must train" in refused("update", f"run={trained}", f"data={reviews_file}", "epochs=0")
    assert "takes new ones as items=" in refused("update", f"run={trained_polar}", f"data={reviews_file}")


def test_new_kinds_of_rows_take_their_settings_and_a_later_rating_stands(tmp_path):
    def liked(model, user):
        rows = saved_users(model.path).filter(pc.field("user_id") == user)
        return Histories.from_table(rows).through("test").liked.tolist()

    (file := tmp_path / "pairs.csv").write_text("u,a\nu,b\nv,a\nv,b\n")
    model = fit("popular", file, columns={"user_id": 0, "item_id": 1}, out=tmp_path / "run")
    headers = {"user_id": "user_id", "item_id": "item_id"}
    update = partial(model.update, columns=headers)
    assert liked(update([{"user_id": "w", "item_id": "a", "event": "undo"}], events={"undo": -1}), "w") == [
        False
    ]
    assert liked(update([{"user_id": "x", "item_id": "a", "rating": 1}], positive_above=3), "x") == [False]
    both = [{"user_id": "x", "item_id": "a", "rating": rating} for rating in (5, 2)]
    assert liked(once := update(both), "x") == [True] and update(both).version == once.version
    assert liked(update(both[1:]), "x") == [False]
    for keys in {"events": {"undo": 2}}, {"positive_above": 1}:
        with pytest.raises(DistRecError, match="train it anew"):
            update(both, **keys)
    model.update(remove_users=["x", "X"])
    with pytest.raises(DistRecError, match="an erasure deletes the versions before it"):
        model.update(version="previous")
