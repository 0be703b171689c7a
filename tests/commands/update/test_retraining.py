"""What updates gave a model outlives rollbacks, retraining and the cache."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.models.bundle import Bundle
from dist_rec.storage.storage import Location
from tests.helpers import FIXTURES, manifest, model_files, run, run_until_killed, snapshot, write_csv
from tests.live_runs import GONE, ITEMS, MONDAY, OLD, TUESDAY, WEDNESDAY, pairs, served_pairs, traces

SMALL = {"device": "cpu", "model": {"dim": 8, "text_dim": 4}, "patience": None}


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    return tmp_path / "run"


def stored_rows(run):
    """All that the served version's data says of each row."""
    folder = Path(Bundle.open(Location.of(run)).prepared.uri)
    ids = pq.read_table(folder / "items.parquet")["item_id"].to_pylist()
    events = [event["name"] for event in manifest(folder)["events"]]
    names = "items", "events", "liked", "times", "ratings", "weights", "texts"
    return sorted(
        (user["user_id"], ids[item], event is not None and events[event], *rest)
        for user in pq.read_table(folder / "users").to_pylist()
        for item, event, *rest in zip(*(user[name] for name in names), strict=True)
    )


def statuses(model):
    return {
        row["item_id"]: row["status"] for row in Bundle.open(Location(model.path)).catalogue.table.to_pylist()
    }


def test_clearing_the_cache_and_moving_the_run_break_nothing(out, tmp_path):
    fit("tafa_rank", OLD, out=out, epochs=1, **SMALL)
    shutil.rmtree(tmp_path / "storage")
    model = load(moved := shutil.move(out, tmp_path / "moved"), device="cpu")
    assert model.explain("u1", ITEMS[-1]).drivers
    assert served_pairs(model.update(MONDAY, force=True).path) == pairs(OLD, MONDAY)
    assert not traces(moved / "model", words=["xyzzyplugh brew"])


def test_more_epochs_go_on_from_the_checkpoint_and_keep_the_updates(out, capsys):
    updated = fit("tafa_rank", OLD, out=out, epochs=1, **SMALL).update(MONDAY, force=True)
    longer = fit("tafa_rank", OLD, out=out, epochs=2, **SMALL)
    assert "resuming after epoch 1" in capsys.readouterr().err
    assert served_pairs(out) == pairs(OLD, MONDAY) and longer.version > updated.version
    assert json.loads((out / "metrics.json").read_text())["epochs_run"] == 2
    assert longer.update(version="previous").version == updated.version


def test_an_updated_version_does_not_show_the_metrics_of_another(out):
    trained = fit("popular", OLD, out=out)
    updated = trained.update(MONDAY)
    [record] = json.loads((out / "updates.json").read_text())
    record["validation"].pop("track_record", None)  # which is of the versions before it
    assert updated.metrics == {"valid": {}, "test": {}, "update": record["validation"]}
    assert trained.metrics["test"] and updated.update(version="previous").metrics == trained.metrics


def test_a_fresh_export_replaces_the_live_model_only_when_asked(out, article_folder):
    live = fit("popular", OLD, out=out).update(MONDAY).update(TUESDAY)
    before = snapshot(out)
    with pytest.raises(DistRecError, match="replace=true"):
        fit("rp3beta", OLD + MONDAY, out=out)
    with pytest.raises(DistRecError, match="serves a model of reviews"):
        fit("tfidf", article_folder, out=out, replace=True)
    assert snapshot(out) == before

    recent = [row for row in OLD + MONDAY if row["timestamp"] > 1.7e9 + 86_400]
    model = fit("rp3beta", recent, out=out, replace=True)
    assert (model.name, served_pairs(out)) == ("rp3beta", pairs(recent, TUESDAY))
    assert manifest(out / "model")["versions"][-2:] == [live.version, model.version]
    assert fit("rp3beta", recent, out=out, replace=True).version == model.version

    whole = fit("rp3beta", OLD + MONDAY + TUESDAY, out=out, replace=True)
    assert whole.metrics["test"] == json.loads((out / "metrics.json").read_text())["test"] != {}
    assert not (out / "retrained").exists()


@pytest.mark.slow
def test_a_killed_retraining_leaves_the_live_model_and_goes_on(out, tmp_path):
    live = fit("popular", OLD, out=out).update(TUESDAY)
    words = "train", "rp3beta", f"data={write_csv(tmp_path / 'all.csv', OLD + MONDAY)}", f"out={out}"
    run_until_killed(
        "dist_rec.commands.train.retraining:_update_folders",
        "(args[0].parent / 'retrained').exists()",
        *words,
        "replace=true",
    )
    assert load(out).version == live.version
    assert live.update(WEDNESDAY).name == "popular"
    run(*words)
    assert (load(out).name, served_pairs(out)) == ("rp3beta", pairs(OLD, MONDAY, TUESDAY, WEDNESDAY))


def test_after_a_rollback_the_next_update_keeps_the_later_rows_unless_they_are_discarded(out):
    first = fit("popular", OLD, out=out)
    first.update(MONDAY).update(TUESDAY)
    first.update(version=first.version, keep=1)
    assert served_pairs(out) == pairs(OLD)
    first.update(WEDNESDAY)
    assert served_pairs(out) == pairs(OLD, MONDAY, TUESDAY, WEDNESDAY)
    first.update(version="previous", discard_rows=True)
    first.update(TUESDAY)
    assert served_pairs(out) == pairs(OLD, TUESDAY)


@pytest.mark.slow
def test_rows_outlive_a_rollback_from_a_retrained_model_and_a_retraining_after_a_rollback(out):
    first = fit("popular", OLD, out=out)
    fit("rp3beta", OLD, out=out, replace=True).update(MONDAY)
    first.update(version=first.version)
    assert first.update(TUESDAY).name == "popular" and served_pairs(out) == pairs(OLD, MONDAY, TUESDAY)
    first.update(version="previous")
    fit("rp3beta", OLD, out=out, epochs=7)
    assert served_pairs(out) == pairs(OLD, MONDAY, TUESDAY)


def test_a_run_that_the_last_release_rolled_back_keeps_the_later_rows(out):
    first = fit("popular", OLD, out=out)
    later = first.update(MONDAY)
    (Path(Bundle.open(Location.of(out)).prepared.uri) / "updated.parquet").unlink()
    state = {"format": "dist_rec.model", "version": 2, "current": first.version}
    (out / "model/_manifest.json").write_text(
        json.dumps(state | {"versions": [first.version, later.version]})
    )
    first.update(TUESDAY)
    assert served_pairs(out) == pairs(OLD, MONDAY, TUESDAY)


@pytest.mark.parametrize(("repeats", "timed"), [("strongest", True), ("sum", False)])
def test_carried_rows_are_what_they_were(repeats, timed, out, tmp_path):
    def exported(rows):
        """A shop's file has its own headers, dates, events and weights."""
        kinds = "view", "purchase", "dislike", "view", "wishlist"
        return [
            {"customer": row["user_id"], "sku": row["item_id"], "kind": kinds[n % 5], "units": 1 + n % 3 / 2}
            | ({"day": f"{1 + int(row['timestamp'] - 1.7e9) // 86_400:02d}/03/2024"} if timed else {})
            | {"text": row["text"]}
            for n, row in enumerate(rows)
        ]

    columns = {"user_id": "customer", "event": "kind", "weight": "units"} | (
        {"timestamp": "day"} if timed else {}
    )
    settings = {"columns": columns, "repeats": repeats, "events": {"wishlist": 2}}
    settings |= {"date_format": "%d/%m/%Y"} if timed else {}
    model = fit("popular", exported(OLD), out=out, **settings)
    model.update(exported(MONDAY + MONDAY[:10] + OLD[:20]), force=True).update(exported(TUESDAY), force=True)
    before = stored_rows(out)
    fit("popular", exported(OLD), out=out, epochs=5, **settings)
    assert stored_rows(out) == before
    model.update(exported(TUESDAY), force=True)  # the file is still known, so its rows are no repeats
    assert stored_rows(out) == before


def test_changed_entries_outlive_the_old_catalogue_and_yield_to_a_newer_one(out):
    entries = [{"item_id": item, "status": "active"} for item in ITEMS]
    changed = [{"item_id": item, "status": "recalled"} for item in (*ITEMS[:2], "tea-new")]
    expected = statuses(fit("popular", OLD, items=entries, out=out).update(items=changed))
    assert statuses(fit("popular", OLD, items=entries, out=out, epochs=5)) == expected
    entries[0]["status"] = "relaunched"
    model = fit("popular", OLD, items=entries, out=out, replace=True)
    assert statuses(model) == expected | {ITEMS[0]: "relaunched"}


@pytest.mark.parametrize("release", ["this", "last"])
def test_added_articles_outlive_retraining_and_rollbacks(release, out, article_folder):
    new = [
        {"article_id": f"new-{n}", "title": "glacier rain", "abstract": "ice melt ocean"} for n in range(3)
    ]
    first = fit("tfidf", article_folder, out=out)
    updated = first.update(items=new[:1])
    if release == "last":
        shutil.rmtree(out / "data" / updated.version)
        stored = {key: value for key, value in manifest(model_files(out)).items() if key != "added_articles"}
        (model_files(out) / "_manifest.json").write_text(json.dumps(stored))
    retrained = fit("tfidf", article_folder, out=out, epochs=7)
    assert retrained.related("new-0").to_list() == updated.related("new-0").to_list()
    retrained.update(items=new[1:2]).update(version="previous")
    latest = retrained.update(items=new[2:])
    assert {row["article_id"] for row in latest.related("new-0", 2).to_list()} == {"new-1", "new-2"}


def test_the_updates_of_the_last_release_outlive_retraining(out):
    shutil.copytree(FIXTURES / "v2/models/updated", out)
    before = served_pairs(out)
    run("train", "popular", f"data={FIXTURES}/v2/shop", f"out={out}", "replace=true")
    assert load(out).name == "popular" and set(served_pairs(out)) >= set(before)


def test_a_tuning_replaces_a_live_model(out, tmp_path):
    fit("popular", OLD, out=out).update(TUESDAY, remove_users=[GONE])
    data = write_csv(tmp_path / "all.csv", OLD + MONDAY)
    run("tune", "rp3beta", f"data={data}", f"out={out}", "trials=1", "replace=true")
    assert manifest(model_files(out))["name"] == "rp3beta" and not traces(out, tmp_path / "storage")
    assert served_pairs(out) == pairs(OLD, MONDAY, TUESDAY, without=[GONE])
