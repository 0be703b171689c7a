"""Keys, help and configs."""

import os
import re
import subprocess
import sys
from dataclasses import asdict

import hydra
import pytest

from dist_rec.commands.command import model_command_config
from dist_rec.commands.main import COMMANDS
from dist_rec.commands.tune.grid import Grid
from dist_rec.config import CompareConfig, PrepareConfig, TrainConfig, TuneConfig
from dist_rec.config.composition import CONFIGS, compose_config, flatten
from dist_rec.data.prepare.sources import locate, prepare
from dist_rec.data.prepared import Sizes
from dist_rec.models import MODELS
from tests.helpers import ROOT, run, run_process

VERBS = ["prepare", "train", "tune", "evaluate", "export", "compare", "report", "doctor"]
SIZES = Sizes(users=10, items=10, words=10, vector_dim=4, typical_reviews=2, typical_words=2)


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_examples_and_keys_and_imports_nothing_heavy(verb):
    command = [sys.executable, "-X", "importtime", "-m", f"dist_rec.{verb}", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.count(f"dist-rec {verb}") >= 2 and "  out=" in result.stdout
    assert not {"torch", "ray", "pyarrow"} & set(result.stderr.split())


def test_help_for_a_model_shows_its_own_defaults(capsys):
    run("train", "tafa_base", "--help-all")
    assert "model.nce=false" in capsys.readouterr().out


@pytest.mark.parametrize("words", [["train", "tafa_next"], *([verb] for verb in COMMANDS)], ids=" ".join)
def test_help_shows_a_newcomer_at_most_a_dozen_keys(words, capsys):
    run(*words, "--help")
    assert 1 <= len(re.findall(r"^  [\w.]+=", capsys.readouterr().out, re.MULTILINE)) <= 12


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "the nearest is 'train'"),
        (["train"], "name a MODEL"),
        (["train", "taffa"], "the nearest is 'tafa'"),
        (["train", "tafa", "epoch=3"], "unknown key 'epoch'; the nearest is 'epochs'"),
        (["train", "tafa", "+fusion_dim=3"], "the nearest is 'model.fusion_dim'"),
        (["train", "tafa", "trials=3"], "unknown key 'trials'"),
        (["train", "tafa", "reviews.csv"], "expected key=value"),
        (["train", "tafa", "epochs=many"], "epochs=many"),
        (["train", "tafa", "epochs=0"], "epochs=0: must be at least 1"),
        (["train", "tafa", "lr=nan"], "must be a finite number"),
        (["train", "tafa", "model.dropout=1"], "must be below 1"),
        (["train", "tafa", "device=gpu"], "must be one of auto, cpu, cuda"),
        (["train", "tafa", "device=cpu", "gpus_per_worker=1"], "contradicts"),
        (["train", "tafa", "preset=tafa_papr"], "the nearest is 'tafa_paper'"),
        (["train", "tafa", "preset=polar_paper"], "is for polar, not tafa"),
        (
            ["train", "tafa", "model.encoder_dim=1000000000000", "device=cpu"],
            "out of memory while building the model; lower its sizes",
        ),
        (["train", "tafa", "data="], "must be given a value"),
        (["tune", "tafa", "search.lr=[0,1]"], "lr=0.0: must be above 0"),
        (["tune", "tafa", "search.lr=0.1"], "must be a list"),
        (["compare"], "give models=[a,b]"),
        (["compare", "models=[wrmf,bm25]"], "all for articles"),
        (["compare", "models=[wrmf,eaze]"], "the nearest is 'ease'"),
        (["export", "run=nowhere", "k=100001"], "must be at most 100,000"),
        (["prepare", "data=demo", "columns.user=a"], "the nearest is 'user_id'"),
        (["prepare", "data=demo", "columns.user_id=a", "columns.item_id=1"], "mixes headers with places"),
        (["export"], "give run=RUN"),
        (["export", "run=nowhere"], "no such folder"),
        (["export", "run=nowhere", "k=0"], "k=0: must be at least 1"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_mistakes_get_one_line(refused, words, message):
    assert message in refused(*words)


def test_a_failing_process_prints_only_that_line():
    result = run_process("train", "tafa", "data=/absent/reviews.csv")
    assert (result.returncode, result.stderr) == (1, "error: /absent/reviews.csv: no such file or folder\n")


@pytest.mark.parametrize("path", ["a b/c,d [1]=é.csv", "s3://bucket/day=1/*.parquet", "007", "it's.csv"])
def test_paths_need_no_extra_quoting(path):
    assert model_command_config(TrainConfig, ["tafa", f"data={path}"]).data == path


@pytest.mark.parametrize("name", MODELS)
def test_every_model_has_a_config_and_a_grid(name):
    config = model_command_config(TuneConfig, [name, "trials=3"])
    grid, own = Grid(config, SIZES), flatten(asdict(config))
    assert config.name == name and grid.first == {key: own[key] for key in grid.axes}


@pytest.mark.parametrize("preset", sorted(path.stem for path in CONFIGS.glob("preset/*")))
def test_every_preset_changes_its_model(preset):
    name = preset.partition("_")[0]
    assert model_command_config(TrainConfig, [name, f"preset={preset}"]) != model_command_config(
        TrainConfig, [name]
    )


def grid_of(*words, sizes=SIZES):
    return Grid(model_command_config(TuneConfig, ["tafa", *words]), sizes)


def test_the_grid_is_the_papers_less_fixed_and_idle_keys():
    assert grid_of().size == 4 * 13 * 4 * 5
    assert "model.l2" not in grid_of("model.l2=3").axes
    assert grid_of(sizes=Sizes(users=10, items=10)).axes.keys() == {"model.encoder_dim", "model.l2"}
    assert grid_of("search.lr=[0.1,0.2]").axes["lr"] == [0.1, 0.2]


@pytest.mark.parametrize("positive_above, searched", [(3, True), (0, False)])
def test_the_weight_of_low_ratings_is_searched_only_if_there_are_any(reviews_file, positive_above, searched):
    data = prepare(
        locate(PrepareConfig(data=str(reviews_file), vectors="none", positive_above=positive_above))
    )
    grid = Grid(model_command_config(TuneConfig, ["tafa_rank"]), data.sizes)
    assert ("model.disliked_target" in grid.axes) == searched


@pytest.mark.parametrize("sampler", ["climb", "random"])
def test_a_search_starts_from_the_defaults_and_in_the_end_tries_every_point_once(sampler):
    grid, finished = grid_of("model.l2=1", f"sampler={sampler}"), []
    summit = {"model.encoder_dim": 100, "model.fusion_dim": 64, "model.lstm_dim": 128}
    for number in range(grid.size):
        point = grid.next_point([entry["values"] for entry in finished], finished)
        steps = sum(
            abs(values.index(point[key]) - values.index(summit[key])) for key, values in grid.axes.items()
        )
        finished.append({"trial": number, "values": point, "score": -steps})
    points = [entry["values"] for entry in finished]
    assert points[0] == grid.first and len({tuple(point.values()) for point in points}) == grid.size == 80
    assert sampler == "random" or points.index(summit) < 22


@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "jobs").glob("*_*.sh")))
def test_the_papers_jobs_submit_commands_that_compose(script, tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "ray").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    submitted = subprocess.check_output([ROOT / "jobs" / script, "mine", "k_core=5"], env=env, text=True)
    assert submitted
    for line in submitted.splitlines():
        verb, *words = line.removeprefix("job submit -- python -m dist_rec.").split()
        if verb == "compare":
            config = compose_config(CompareConfig, words)
            assert len({MODELS[name].kind for name in config.models}) == 1
        else:
            config = model_command_config(TuneConfig, words)
            assert len(Grid(config, SIZES).axes) == 1
        assert (config.data, config.k_core) == ("mine", 5)


def test_polars_sweeps_get_a_folder_each(tmp_path):
    (tmp_path / "ray").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "ray").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    submitted = subprocess.check_output([ROOT / "jobs/polar_sweeps.sh", "a", "out=b/"], env=env, text=True)
    configs = [model_command_config(TuneConfig, line.split()[6:]) for line in submitted.splitlines()]
    assert [config.out for config in configs] == ["b/polar_loc", "b/polar_glo"]


def test_the_tests_compose_as_hydra_does(monkeypatch):
    commands = [
        [
            "tafa",
            "preset=tafa_paper",
            "model.l2=2",
            "search.lr=[0.1,1]",
            "columns.user_id=who is it",
            "out=a,b",
        ],
        ["tafa", "patience=null", "model.fusion_dim=32"],
        ["tafa"],
        ["ease", "columns={item_id:sku}"],
    ]
    quick = [model_command_config(TuneConfig, words) for words in commands]
    monkeypatch.setattr("dist_rec.config.composition.compose", hydra.compose)
    assert quick == [model_command_config(TuneConfig, words) for words in commands]
