"""Two commands change one run on an object store, where no lock makes them take turns."""

import json
import subprocess
import sys

import pytest

from dist_rec import DistRecError, fit, load
from dist_rec.commands.train import run as training
from dist_rec.storage import conditional
from dist_rec.storage.conditional import change_json
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import kept_versions
from dist_rec.training import saving
from tests.helpers import write_csv
from tests.live_runs import GONE, MONDAY, OLD, TUESDAY, WEDNESDAY, pairs, served_pairs, traces

pytestmark = pytest.mark.parametrize("store", ["s3", "gcs"], indirect=True)


@pytest.fixture
def live(store, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    return fit("popular", OLD, out=f"{store}/run")


def overtake(monkeypatch, owner, name, rival, when=lambda *args: True):
    """Run `rival` from start to end, just before the first fitting call of a function."""
    real = getattr(owner, name)

    def call(*args):
        if when(*args):
            monkeypatch.setattr(owner, name, real)
            rival()
        return real(*args)

    monkeypatch.setattr(owner, name, call)


def overtake_at_the_write(monkeypatch, store, rival):
    """The loser has read the manifest and found it unchanged, so only the store can refuse its write."""
    stored = type(conditional._stored(store))
    overtake(monkeypatch, stored, "write_if_unchanged", rival, lambda _, new, stamp: "current" in new)


def assert_tidy(store, updates):
    kept = kept_versions(store / "run/model")
    assert [folder.name for folder in (store / "run/model/versions").children()] == kept
    data = {folder.name for folder in (store / "run/data").children()}
    assert {name for name in data if not name.startswith("training")} <= set(kept)
    assert len((store / "run/updates.json").read_json()) == updates


def test_the_store_refuses_a_write_over_a_change_that_the_writer_has_not_seen(store):
    file = store / "list.json"
    for expected in ["rival", "own"], ["rival", "own"] * 2:  # of a new file, and then of one that exists
        rivals = [lambda: change_json(file, lambda old: [*(old or []), "rival"])]

        def appended(old, rivals=rivals):
            while rivals:
                rivals.pop()()
            return [*(old or []), "own"]

        assert change_json(file, appended) == file.read_json() == expected


@pytest.mark.slow
def test_the_loser_of_two_updates_adds_its_rows_to_the_winners(live, store, monkeypatch):
    overtake_at_the_write(monkeypatch, store, lambda: live.update(MONDAY, keep=1))
    live.update(TUESDAY)
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY)
    assert_tidy(store, updates=2)


@pytest.mark.slow
def test_an_update_that_an_erasure_overtakes_leaves_no_copy(live, store, tmp_path, monkeypatch):
    overtake(monkeypatch, saving, "_write_unsharded", lambda: live.update(remove_users=[GONE]))
    live.update(MONDAY)
    assert served_pairs(live.path) == pairs(OLD, MONDAY, without=[GONE])
    assert not traces(store, tmp_path / "storage")
    assert_tidy(store, updates=2)


@pytest.mark.slow
def test_an_erasure_that_an_update_overtakes_is_not_lost(live, store, monkeypatch):
    overtake_at_the_write(monkeypatch, store, lambda: live.update(MONDAY))
    live.update(remove_users=[GONE])
    assert served_pairs(live.path) == pairs(OLD, MONDAY, without=[GONE]) and not traces(store)


@pytest.mark.slow
def test_a_command_that_publishes_nothing_prunes_nothing_of_a_running_one(live, store, monkeypatch, capsys):
    overtake(monkeypatch, saving, "_write_unsharded", lambda: live.update(OLD[:5], keep=3))
    live.update(MONDAY)
    assert served_pairs(live.path) == pairs(OLD, MONDAY) and "starting again" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_retraining_keeps_what_was_published_while_it_trained(live, store, monkeypatch):
    overtake(monkeypatch, training, "serve_retrained", lambda: live.update(TUESDAY, keep=1))
    assert fit("rp3beta", OLD + MONDAY, out=f"{store}/run", replace=True).name == "rp3beta"
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY)

    overtake(monkeypatch, saving, "_write_unsharded", lambda: live.update(remove_users=[GONE]))
    with pytest.raises(DistRecError):
        fit("popular", OLD + MONDAY, out=f"{store}/run", replace=True)
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY, without=[GONE]) and not traces(store)


@pytest.mark.slow
def test_three_processes_at_once_lose_nothing(live, store, tmp_path):
    keys = [
        f"data={write_csv(tmp_path / 'monday.csv', MONDAY)}",
        f"data={write_csv(tmp_path / 'rest.csv', TUESDAY + WEDNESDAY)}",
        f"remove_users={write_csv(tmp_path / 'erase.csv', [{'user_id': GONE}])}",
    ]
    command = [sys.executable, "-m", "dist_rec.update", f"run={live.path}"]
    racers = [subprocess.Popen([*command, key], stderr=subprocess.PIPE, text=True) for key in keys]
    for racer in racers:
        said = racer.communicate(timeout=900)[1]
        assert racer.returncode == 0, said
    assert served_pairs(live.path) == pairs(OLD, MONDAY, TUESDAY, WEDNESDAY, without=[GONE])
    assert not traces(store) and load(live.path).recommend(GONE).unknown == [GONE]
    log = json.loads(Location.of(f"{store}/run/updates.json").read_bytes())
    assert sum(entry["new_rows"] for entry in log) >= len(pairs(MONDAY, TUESDAY, WEDNESDAY, without=[GONE]))
