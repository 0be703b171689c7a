"""What a release stored still opens. tests/fixtures/README.md says how each version's files were made."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from dist_rec import DistRecError, load
from dist_rec.parallel.tables import read_rows
from dist_rec.storage.storage import Location
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from tests.helpers import FIXTURES, Quiet, manifest, metrics, model_files, reported, run, task_for

RELEASE = FIXTURES / "f729663"
CACHE = Path(__file__).with_name("cache")
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
MODELS_2 = json.loads((FIXTURES / "v2/models.json").read_text())
LIBRARIES = {"wrmf": "implicit", "wmd": "ot"}
RUNS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*/expected.json"))


def test_there_are_fixtures_of_both_kinds():
    assert {manifest(model_files(FIXTURES / name))["data"]["kind"] for name in RUNS} == {
        "reviews",
        "articles",
    }


def assert_same_answers(folder, answers):
    model = load(folder, device="cpu")
    for method, (question, listed) in answers.items():
        found = getattr(model, method)(question, 5).to_list()
        assert found == [row | {"score": pytest.approx(row["score"], abs=1e-3)} for row in listed]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_model_gives_the_lists_that_it_gave(name):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    assert_same_answers(FIXTURES / name, expected["answers"])


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_checkpoint_goes_on_training_on_its_stored_data(name, tmp_path, capsys):
    expected = json.loads((FIXTURES / name / "expected.json").read_text())
    out = shutil.copytree(FIXTURES / name, tmp_path / "run")
    run(
        "train",
        *expected["words"],
        f"data={(FIXTURES / name).parent / expected['data']}",
        f"out={out}",
        "epochs=3",
    )
    assert "resuming after epoch 2" in capsys.readouterr().err
    assert [record["loss"] for record in metrics(out)["history"]][:2] == expected["losses"]
    assert metrics(out)["history"][2]["loss"] < max(expected["losses"])
    # The stored model is kept as the version before the new one.
    assert_same_answers(min((out / "model" / "versions").iterdir()), expected["answers"])


@pytest.mark.parametrize("name", ANSWERS["models"])
def test_each_kind_of_stored_model_gives_its_lists_and_its_metrics(name, tmp_path):
    folder, expected = RELEASE / "models" / name, ANSWERS["models"][name]
    if name in LIBRARIES:
        pytest.importorskip(LIBRARIES[name])
    assert_same_answers(folder, expected["answers"])
    if not manifest(folder)["refitted"]:
        run("evaluate", f"run={folder}", "device=cpu", f"out={tmp_path / 'test.json'}")
        found = json.loads((tmp_path / "test.json").read_text())["test"]
        for metric, estimate in expected["test"].items():
            assert found[metric] == pytest.approx(estimate, abs=2e-3)


@pytest.mark.parametrize("name", MODELS_2)
def test_the_other_models_of_format_2_give_their_lists(name):
    assert_same_answers(FIXTURES / "v2/models" / name, MODELS_2[name])


def test_an_updated_run_of_format_2_takes_another_update_from_its_own_data(tmp_path):
    folder = shutil.copytree(FIXTURES / "v2/models/updated", tmp_path / "run")
    rows = [{"user_id": "newcomer", "item_id": "coffee-01", "event": "purchase", "timestamp": 1_740_000_000}]
    served = load(folder, device="cpu").update(rows, epochs=0).recommend(["newcomer", "shopper-0003"], 49)
    assert not served.unknown and len(json.loads((folder / "updates.json").read_text())) == 2
    assert "coffee-01" not in [row["item_id"] for row in served.to_list() if row["user_id"] == "newcomer"]


def test_a_refitted_run_of_format_2_is_reported_by_the_model_that_it_tested(tmp_path):
    [_, ndcg, *_], *_ = reported(FIXTURES / "v2/tafa_next", tmp_path, "device=cpu")[1]["headline"]["rows"]
    assert ndcg == pytest.approx(metrics(FIXTURES / "v2/tafa_next")["test"]["ndcg@10"], abs=2e-3)


@pytest.fixture
def users_folder(tmp_path, monkeypatch):
    """The working folder of a user of the release. It is also their storage root, with the cache."""
    folder = shutil.copytree(RELEASE, tmp_path / "work", ignore=shutil.ignore_patterns("models"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DIST_REC_STORAGE", str(folder))
    (folder / "killed").rename(folder / "runs")
    shutil.copytree(CACHE, folder / "prepared", ignore=shutil.ignore_patterns("*.md"))
    for file in (*folder.glob("prepared/*/_manifest.json"), *folder.glob("runs/*/config.yaml")):
        file.write_text(file.read_text().replace("vectors.txt", str(folder / "vectors.txt")))
    return folder


@pytest.mark.parametrize("name", ANSWERS["killed"])
def test_a_killed_run_on_a_raw_file_is_found_without_out_and_goes_on(name, users_folder, capsys):
    expected = ANSWERS["killed"][name]
    runs = users_folder / "runs"
    run(*expected["words"])
    assert "resuming after epoch 2" in capsys.readouterr().err
    losses = [record["loss"] for record in metrics(runs / expected["folder"])["history"]]
    assert losses[:2] == pytest.approx(expected["losses"][:2], rel=1e-3)
    # tafa_rank hides other items than in the release, and polar draws other triples. On so few rows that
    # moves an epoch's loss a lot, though less than starting from fresh weights would.
    spread = np.ptp(expected["losses"])
    assert losses[2] == pytest.approx(expected["losses"][2], abs=spread / 2)


def test_a_killed_run_stops_and_says_what_to_do_if_its_files_or_its_cache_have_changed(
    users_folder, refused, capsys
):
    words = ANSWERS["killed"]["random"]["words"]
    out = f"out={users_folder / 'runs' / ANSWERS['killed']['random']['folder']}"
    advice = "give data= the prepared folder that it began on"
    assert advice in refused(*words, out, "repeats=sum")
    os.utime("reviews.csv", (2**32, 2**32))
    assert advice in refused(*words)
    kept = (users_folder / "prepared/dbf8941ea03a").rename(users_folder / "kept")
    shutil.copy2(RELEASE / "reviews.csv", "reviews.csv")
    assert advice in refused(*words, out)
    run(*words, f"data={kept}")
    assert "resuming after epoch 2" in capsys.readouterr().err


def test_a_model_of_format_1_explains_from_its_raw_file_or_from_that_prepared_again(users_folder):
    model = load(RELEASE / "models/tafa_rank_refitted", device="cpu")
    expected = model.explain("listener-0003", "jazz-01", data="prepared/dbf8941ea03a")
    assert model.explain("listener-0003", "jazz-01", data="reviews.csv") == expected
    shutil.rmtree("prepared")
    for name, seed in ("again", 0), ("other", 1):
        words = "vectors=none", "vector_dim=4", "split_by=random", f"split_seed={seed}"
        run("prepare", "data=reviews.csv", f"out={name}", *words)
    for data in "reviews.csv", "again":
        assert model.explain("listener-0003", "jazz-01", data=data) == expected
    with pytest.raises(DistRecError, match="give data= its raw files"):
        model.explain("listener-0003", "jazz-01", data="other")


def test_a_sampled_tables_state_is_converted_from_format_1():
    folder = FIXTURES / "v1" / "tafa_rank"
    checkpoints = Checkpoints(Location.of(folder / "checkpoints"))
    words = json.loads((folder / "expected.json").read_text())["words"]
    loop = Loop(task_for(words[0], folder.parent / "reviews", *words[1:]), checkpoints, Quiet())
    weights, average, moments = map(checkpoints.read, ("weights", "average", "optimizer"))
    torch.testing.assert_close(
        loop.model.state_dict(), weights, rtol=2**-8, atol=0, check_dtype=False
    )  # bf16
    squares = loop.row_optimizer.moments["free.weight.square"]
    torch.testing.assert_close(squares, moments["free.weight.square"].mean(1))

    kept = (average["clock"] - average["free.weight.stamps"]).exp().float()[:, None]
    expected = weights["free.weight"].lerp(average["free.weight"], kept)
    with loop.average.applied():
        torch.testing.assert_close(read_rows(loop.model.free, slice(None)), expected, rtol=0, atol=1e-4)


def test_a_run_of_the_release_is_not_taken_for_one_with_a_newer_key_set(users_folder, capsys):
    runs = users_folder / "runs"
    (users_folder / "items.csv").write_text("item_id,title\njazz-01,Blue\n")
    run(*ANSWERS["killed"]["random"]["words"], "items=items.csv")
    assert "resuming" not in capsys.readouterr().err
    assert len(list(runs.iterdir())) == len(ANSWERS["killed"]) + 1


def test_a_stored_search_and_comparison_are_reported(users_folder):
    assert_same_answers("tuned", ANSWERS["tuned"]["answers"])
    run("report", "run=compared", "out=report.html", "device=cpu")
    figures = {figure["key"]: figure for figure in json.loads(Path("report.json").read_text())["figures"]}
    reported = {model: ndcg for _, model, ndcg, _ in map(dict.values, figures["models"]["points"])}
    assert reported == pytest.approx(
        {row["model"]: float(row["ndcg"]) for row in rows("compared/results.csv")}
    )


def rows(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


@pytest.mark.ray
def test_a_stored_search_and_comparison_go_on_from_their_ledgers(users_folder, capsys):
    from dist_rec.distributed.cluster import connected

    trials, table = rows("tuned/leaderboard.csv"), rows("compared/results.csv")
    with connected():
        run(*ANSWERS["compared"]["words"], "out=compared")
        run(*ANSWERS["tuned"]["words"], "out=tuned", "refit=false")  # which was the default then
        assert "trials to run" not in capsys.readouterr().err
        assert_same_answers("tuned", ANSWERS["tuned"]["answers"])
        run(*ANSWERS["tuned"]["words"], "out=tuned", "trials=3")
    assert "1 trials to run" in capsys.readouterr().err
    assert [row for row in rows("tuned/leaderboard.csv") if row["trial"] != "2"] == trials
    for row, before in zip(rows("compared/results.csv"), table, strict=True):
        assert row.items() >= before.items()
