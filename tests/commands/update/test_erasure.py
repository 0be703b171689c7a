"""An erased user or item leaves every copy that dist_rec made, and never comes back."""

import json
import shutil
import threading

import pyarrow.parquet as pq
import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import predates_erasure
from tests.helpers import FIXTURES, manifest, model_files, run, run_until_killed, write_csv
from tests.live_runs import (
    GONE,
    ITEMS,
    MONDAY,
    OLD,
    SECRET,
    TUESDAY,
    WEDNESDAY,
    pairs,
    served_pairs,
    traces,
)


@pytest.fixture
def ours(tmp_path, monkeypatch):
    """The folder of everything that dist_rec writes."""
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "ours" / "storage"))
    return tmp_path / "ours"


@pytest.fixture
def live(ours):
    return fit("popular", OLD, out=ours / "run").update(MONDAY)


@pytest.fixture
def request_file(tmp_path):
    return write_csv(tmp_path / "erase.csv", [{"user_id": GONE}])


def test_one_command_removes_every_copy(ours, word_encoder, tmp_path):
    settings = {"encoder": word_encoder, "epochs": 1, "device": "cpu", "model": {"dim": 4}}
    model = fit("cdae", OLD, out=ours / "run", **settings).update(MONDAY, force=True)
    theirs = write_csv(tmp_path / "tuesday.csv", TUESDAY)
    run_until_killed(
        "dist_rec.training.saving:_stored_folders", True, "update", f"run={model.path}", f"data={theirs}"
    )
    places = (
        "run/model/versions/000003",
        "run/tested",
        "run/data/training",
        "storage/prepared",
        "storage/tables",
    )
    assert all(any(place in file for file in traces(ours)) for place in places)
    assert list((ours / "storage" / "sentences").iterdir()) and (ours / "run" / "checkpoints").exists()

    erased = model.update(remove_users=[GONE])
    assert not traces(ours) and served_pairs(erased.path) == pairs(OLD, MONDAY, without=[GONE])
    assert not (ours / "storage" / "sentences").exists() and not (ours / "run" / "checkpoints").exists()
    assert SECRET in theirs.read_text()
    assert [predates_erasure(Location(model.path), one.version) for one in (model, erased)] == [True, False]


def test_no_rollback_file_or_training_brings_them_back(live, ours, tmp_path, refused):
    item = ITEMS[0]
    live.update(remove_users=[GONE], remove_items=[item])
    assert "an erasure deletes" in refused("update", f"run={live.path}", "version=previous")
    respelled = [row | {"user_id": GONE.upper()} for row in TUESDAY if row["user_id"] == GONE]
    live.update(MONDAY + TUESDAY + respelled)
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY, without=[GONE, item]) and not traces(ours)
    for keys in {}, {"epochs": 200}, {"seed": 1, "replace": True}:
        model = fit("popular", OLD, out=ours / "run", **keys)
        assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY, without=[GONE, item]), keys
        assert not traces(ours), keys
        assert item not in model.recommend("stranger", 100).table["item_id"].to_pylist()


def test_an_erasure_after_a_rollback_reaches_the_rows_that_wait(live, ours):
    live.update(version="previous")
    live.update(remove_users=[GONE])
    assert served_pairs(live.path) == pairs(OLD, without=[GONE]) and not traces(ours)
    live.update(TUESDAY)
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY, without=[GONE])


def test_refused_rows_do_not_hold_up_an_erasure(live, ours):
    with pytest.raises(DistRecError, match="timestamp"):
        live.update([TUESDAY[0] | {"timestamp": "soon"}], remove_users=[GONE])
    assert served_pairs(live.path) == pairs(OLD, MONDAY, without=[GONE]) and not traces(ours)


def states_while(command, folder, copies, monkeypatch):
    """A copy of the folder after each change that the command makes to it, which is what a kill leaves."""
    states, last, lock = [], {}, threading.RLock()

    def copying(step):
        def call(self, *args):
            with lock:
                step(self, *args)
                files = Location.of(folder).listing()
                if (now := {name: info.mtime_ns for name, info in files.items()}) != last:
                    last.clear()
                    last.update(now)
                    states.append(shutil.copytree(folder, copies / str(len(states))))

        return call

    with monkeypatch.context() as patch:
        for name in "move_to", "delete":
            patch.setattr(Location, name, copying(getattr(Location, name)))
        command()
    return states


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_next_command_finishes_an_erasure_that_was_killed_at_any_step(
    every, live, ours, request_file, tmp_path, monkeypatch
):
    def beyond_drafts(state):
        names = Location.of(state).listing()
        return [name for name in names if "/." not in name and "/000003" not in name]

    words = "update", f"run={live.path}", "cpus_per_worker=1"
    states = states_while(
        lambda: run(*words, f"remove_users={request_file}"), ours, tmp_path / "at", monkeypatch
    )
    if not every:  # the states that differ only in files which nothing reads yet are left to the slow form
        states = list({tuple(beyond_drafts(state)): state for state in states[:-1]}.values())
    assert len(states) > 12
    for number, state in enumerate(states):
        shutil.rmtree(ours)
        shutil.copytree(state, ours)
        assert load(live.path).recommend("u1", 3).table.num_rows == 3
        if number % 6 == 5:
            fit("popular", OLD, out=ours / "run")
        else:
            run(*words, "keep=3")
        assert served_pairs(live.path) == pairs(OLD, MONDAY, without=[GONE]), number
        assert not traces(ours), number
        assert len(json.loads((ours / "run" / "updates.json").read_text())) == 2 or number % 6 == 5


@pytest.mark.slow
def test_a_bare_update_finishes_an_erasure_that_was_really_killed(live, ours, request_file):
    words = "update", f"run={live.path}"
    run_until_killed("dist_rec.storage.versions:replace_state", True, *words, f"remove_users={request_file}")
    assert traces(ours)
    run(*words)
    assert served_pairs(live.path) == pairs(OLD, MONDAY, without=[GONE]) and not traces(ours)


@pytest.mark.parametrize("release", ["this", "last"])
def test_another_run_of_the_same_data_keeps_working(release, live, ours):
    other = fit("popular", OLD, out=ours / "other")
    if release == "last":  # whose runs read their data from the cache
        shutil.rmtree(ours / "other/data")
        [cached] = (ours / "storage/prepared").iterdir()
        stored = manifest(model_files(other.path)) | {"prepared": str(cached)}
        (model_files(other.path) / "_manifest.json").write_text(json.dumps(stored))
    live.update(remove_users=[GONE])
    assert not traces(ours / "storage") and served_pairs(other.update(MONDAY).path) == pairs(OLD, MONDAY)


def test_an_erasure_of_nobody_fails_and_one_that_is_repeated_does_not(live, capsys):
    with pytest.raises(DistRecError, match="knows none of its 1 ids, such as 'nobody'"):
        live.update(remove_users=["nobody"])
    assert load(live.path).version == live.version == live.update(remove_users=[]).version
    version = live.update(remove_users=[GONE, "late"]).version
    assert "1 of the users to remove are unknown, such as 'late'" in capsys.readouterr().err
    assert live.update(remove_users=[GONE]).version == version
    newcomers = [TUESDAY[1] | {"user_id": name} for name in ("late", "today")]
    live.update(TUESDAY + newcomers, remove_users=["today"])
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY, without=[GONE])


def test_an_id_that_is_erased_already_is_not_taken_for_another_spelling_of_somebody_else(ours):
    names = {"u1": "7", "u2": "007", "u3": "17001"}
    rows = [row | {"user_id": names.get(row["user_id"], row["user_id"])} for row in OLD]
    model = fit("popular", rows, out=ours / "run")
    for _ in range(2):
        model.update(remove_users=["007", "17001.0"])
    assert served_pairs(model.path) == pairs(rows, without=["007", "17001"])


def test_a_removed_item_is_in_no_list_until_it_is_readmitted(ours, tmp_path):
    catalogue = [{"item_id": item, "kind": f"kind {number % 3}"} for number, item in enumerate(ITEMS)]
    settings = {"epochs": 1, "device": "cpu", "model": {"dim": 8, "text_dim": 4}}
    item = ITEMS[1]
    model = fit("tafa_rank", OLD, items=catalogue, out=ours / "run", **settings).update(remove_items=[item])
    users = ["u1", "u2", "stranger"]
    for results in (
        model.recommend(users, 100, seen="keep"),
        model.recommend(users, 100, new_share=0.5),
        model.recommend(users, 100, allow=ITEMS[:20]),
        model.recommend(users, 100, where={"kind": "kind 1"}),
        model.recommend_new([ITEMS[0]], 100),
        model.similar_items(ITEMS[0], 100),
    ):
        assert len(results) and item not in str(results.to_list())
    for what in "", "what=neighbours", "what=embeddings":
        out = tmp_path / f"export {what}"
        run("export", f"run={model.path}", f"out={out}", *([what] if what else ["k=100"]))
        tables = [pq.read_table(file) for file in out.rglob("*.parquet")]
        listed = [
            table[name]
            for table in tables
            for name in ("neighbour_id", "item_id")
            if name in table.column_names
        ]
        assert item not in listed[0].to_pylist() and ITEMS[2] in listed[0].to_pylist(), what
    assert item in str(model.update(readmit_items=[item]).recommend("stranger", 100).to_list())


def test_a_readmitted_user_starts_afresh(live):
    live.update(remove_users=[GONE])
    live.update(TUESDAY, readmit_users=[GONE])
    assert served_pairs(live.path) == sorted(pairs(OLD, MONDAY, without=[GONE]) + pairs(TUESDAY))


def test_users_and_articles_leave_a_model_of_articles(ours, article_folder):
    def listed(model):
        found = model.related("climate-012", 1000), model.related_to_text("glacier rain", 1000)
        return {name for results in found for name in results.table["article_id"].to_pylist()}

    model = fit("tfidf", article_folder, out=ours / "run")
    user = next(filter(None, pq.read_table(next(ours.glob("run/data/*/test")))["user_id"].to_pylist()))
    article = model.related("climate-012").to_list()[0]["article_id"]
    before, words = listed(model), [f"'{user}'", f'"{user}"']
    assert traces(ours, words=words)
    erased = model.update(remove_users=[user], remove_items=[article])
    assert (
        not traces(ours, words=words)
        and article not in listed(erased)
        and len(listed(erased)) > len(before) / 2
    )
    again = fit("bm25", article_folder, out=ours / "run", replace=True)
    assert again.name == "bm25" and not traces(ours, words=words) and article not in listed(again)


def test_a_run_of_the_last_release_can_be_erased_from(ours):
    folder = shutil.copytree(FIXTURES / "v2/models/updated", ours / "run")
    before = served_pairs(folder)
    user = before[0][0]
    load(folder, device="cpu").update(remove_users=[user])
    assert served_pairs(folder) == [pair for pair in before if pair[0] != user]
    assert not traces(folder, words=[f"'{user}'"])


def test_what_the_last_release_removed_without_a_record_does_not_come_back(live, ours, refused):
    [entry] = json.loads((ours / "run/updates.json").read_text())
    (ours / "run/updates.json").write_text(json.dumps([entry | {"removed_rows": 9}]))
    assert "give the same ids again" in refused("update", f"run={live.path}", "version=previous")
    with pytest.raises(DistRecError, match="kept no record"):
        fit("popular", OLD, out=ours / "run", epochs=5)
    live.update(remove_users=["erased long ago"], force=True)
    assert served_pairs(fit("popular", OLD, out=ours / "run", epochs=5).path) == pairs(OLD, MONDAY)


def test_an_erasure_without_the_data_is_finished_by_retraining(ours, request_file, refused):
    model = fit("popular", OLD, out=ours / "run")
    shutil.rmtree(ours / "run" / "data")
    assert "replace=true" in refused("update", f"run={model.path}", f"remove_users={request_file}")
    fit("popular", OLD + WEDNESDAY, out=ours / "run", replace=True)
    assert served_pairs(model.path) == pairs(OLD, WEDNESDAY, without=[GONE]) and not traces(ours)
