"""What a release stored still opens. tests/fixtures/README.md says how each version's files were made."""

import json
import shutil
from pathlib import Path

import pytest

from dist_rec import load
from tests.helpers import manifest, metrics, model_files, run

FIXTURES = Path(__file__).with_name("fixtures")
RUNS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*/expected.json"))


def test_there_are_fixtures_of_both_kinds():
    assert {manifest(model_files(FIXTURES / name))["data"]["kind"] for name in RUNS} == {
        "reviews",
        "articles",
    }


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_model_gives_the_lists_that_it_gave(name):
    expected, model = (
        json.loads((FIXTURES / name / "expected.json").read_text()),
        load(FIXTURES / name, device="cpu"),
    )
    for method, (question, rows) in expected["answers"].items():
        found = getattr(model, method)(question, 5).to_list()
        assert found == [row | {"score": pytest.approx(row["score"], abs=1e-3)} for row in rows]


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
    assert metrics(out)["history"][2]["loss"] < expected["losses"][0]
