"""Small valid updates are taken, and a file that comes again undoes nothing."""

import random
import shutil

import pytest

from dist_rec import DistRecError, fit
from tests.commands.update.test_retraining import stored_rows
from tests.commands.update.test_update_checks import log, shuffled
from tests.helpers import run, write_csv
from tests.live_runs import MONDAY, OLD, pairs, served_pairs

UNTIMED = [
    {"user_id": row["user_id"], "item_id": row["item_id"], "rating": 3 + number % 3}
    for number, row in enumerate(OLD)
]


def rated(stars):
    return [{"user_id": "u1", "item_id": "tea-new", "rating": stars}]


def stored_ratings(run):
    return [row[5] for row in stored_rows(run) if row[:2] == ("u1", "tea-new")]


def test_the_first_bad_review_is_not_taken_for_another_scale(tmp_path):
    model = fit("popular", UNTIMED, out=tmp_path / "run")
    with pytest.raises(DistRecError, match="earlier scale"):
        model.update(rated(0))
    model.update(rated(1))
    assert stored_ratings(tmp_path / "run") == [1]


def test_a_file_that_comes_again_does_not_undo_a_later_rating(tmp_path):
    model = fit("popular", UNTIMED, out=tmp_path / "run")
    days = tmp_path / "days"
    days.mkdir()
    model.update(write_csv(days / "1.csv", rated(5)))
    latest = model.update(write_csv(days / "2.csv", rated(3)))
    for again in days / "1.csv", days:
        assert model.update(again).version == latest.version
        assert stored_ratings(tmp_path / "run") == [3]


def test_a_sale_is_no_shuffle_and_hides_none(tmp_path):
    rng = random.Random(0)
    offers = [f"{500 + 25 * shelf:04d}" for shelf in range(8)]
    usual = log([16, 17])
    sale = [row | {"item_id": rng.choice(offers)} for row in log(range(18, 30))]
    model = fit("popular", log(range(16)), out=tmp_path / "run")
    with pytest.raises(DistRecError, match="seem shuffled"):
        model.update(shuffled(usual) + sale)
    assert model.update(usual + sale).version != model.version


def test_data_that_has_gone_is_made_again_with_the_keys_that_the_error_names(tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_REC_STORAGE", str(tmp_path / "storage"))
    file = write_csv(tmp_path / "old.csv", OLD)
    model = fit("popular", file, out=tmp_path / "run", split_by="random", refit=False)
    shutil.rmtree(tmp_path / "run/data")
    shutil.rmtree(tmp_path / "storage")
    with pytest.raises(DistRecError, match="To make it again") as refusal:
        model.update(MONDAY)
    keys = str(refusal.value).partition("its settings and ")[2].split()
    run("prepare", f"data={file}", f"out={tmp_path / 'again'}", *keys)
    model.update(MONDAY, prepared=tmp_path / "again")
    assert served_pairs(tmp_path / "run") == pairs(OLD, MONDAY)
