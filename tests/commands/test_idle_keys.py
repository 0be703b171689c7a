"""A key that was given and has no effect gets a warning, or stops the command if the result would differ."""

import re
from dataclasses import fields

import pytest

import dist_rec
from dist_rec.commands.command import model_command_config
from dist_rec.commands.idle_keys import idle_in_comparison, idle_in_training
from dist_rec.config import CompareConfig, PrepareConfig, TrainConfig, TuneConfig
from dist_rec.config.composition import compose_config
from dist_rec.data.prepared import Prepared
from dist_rec.storage.storage import Location
from tests.helpers import run, write_csv


@pytest.fixture
def warned(capsys):
    """Run a command, if there are words; return the keys that were warned of."""

    def call(*words):
        if words:
            capsys.readouterr()
            run(*words)
        return set(re.findall(r"^warning: (\S+)= has no effect: ", capsys.readouterr().err, re.MULTILINE))

    return call


def test_data_keys_of_another_kind_or_of_absent_columns(article_folder, tmp_path, warned, refused):
    words = "k_core=0", "encoding=cp1252", "vectors=none", "article_text=title"
    assert warned("prepare", f"data={article_folder}", *words) == {"k_core", "encoding"}
    error = refused("prepare", f"data={article_folder}", "vectors=none", "split_by=time")
    assert "split_by= cannot be applied: it is for reviews" in error
    pairs = write_csv(tmp_path / "pairs.csv", [{"user_id": n % 7, "item_id": n % 9} for n in range(40)])
    words = "article_text=title", "max_vocabulary=9", "k_core=2", "encoding=cp1252", "vectors=none"
    assert warned("prepare", f"data={pairs}", *words) == {"article_text", "max_vocabulary"}
    assert "the data has no ratings" in refused("prepare", f"data={pairs}", "positive_above=2")


def test_a_rule_that_would_not_be_applied_stops_the_command(reviews_file, trained_polar, tmp_path, refused):
    run("prepare", f"data={reviews_file}", "k_core=5", "vectors=none", f"out={tmp_path / 'data'}")
    out = f"out={tmp_path / 'out'}"
    assert "prepared, with k_core=5" in refused("train", "ease", f"data={tmp_path / 'data'}", "k_core=0", out)
    error = refused("export", f"run={trained_polar}", "what=neighbours", "older_by=year", out)
    assert "older_by= cannot be applied" in error


def test_train_evaluate_and_export_warn_only_of_what_was_given(prepared, tmp_path, warned):
    train, saved = ("train", "ease", f"data={prepared}", f"out={tmp_path / 'run'}"), f"run={tmp_path / 'run'}"
    words = "lr=0.001", "seed=0", "shard_rows=100000", "hide=seen"  # defaults, but given all the same
    assert warned(*train, *words) == {"lr", "seed", "shard_rows"}
    assert warned(*train) == set()
    dist_rec.fit("ease", prepared, out=tmp_path / "run", lr=0.001)
    assert warned() == {"lr"}
    words = "recall=0.9", "index=torch", "columns.user_id=who"
    assert warned("evaluate", saved, "split=valid", *words) == {"recall", "index", "columns.user_id"}
    words = "unknown=skip", "spreadsheet=false", "k=3"
    assert warned("export", saved, f"out={tmp_path / 'top.csv'}", *words) == {"unknown"}
    assert warned("export", saved, f"out={tmp_path / 'top.jsonl'}", *words) == {"unknown", "spreadsheet"}


def test_a_models_own_keys_count_if_any_trial_uses_them(prepared):
    data = Prepared.open(Location.of(prepared))

    def idle(kind, *words):
        return idle_in_training(model_command_config(kind, list(words)), data, data).keys()

    assert "model.lstm_dim" in idle(TrainConfig, "tafa_base")
    assert not {"model.lstm_dim", "lr", "seed", "hide"} & idle(TrainConfig, "tafa")
    assert {"search.model.lstm_dim", "grace_epochs"} <= idle(TuneConfig, "tafa_base", "scheduler=none")
    assert "model.lstm_dim" not in idle(TuneConfig, "tafa_base", "search.model.reviews=[false,true]")
    assert "search.lr" in idle(TuneConfig, "ease")


def test_every_key_of_training_is_idle_for_a_model_that_is_fitted_in_one_call_or_known_not_to_be(prepared):
    data = Prepared.open(Location.of(prepared))
    keys = {key.name for key in fields(TrainConfig)} - {key.name for key in fields(PrepareConfig)}
    ease, rank = (
        idle_in_training(model_command_config(TrainConfig, [name, "workers=2"]), data, data).keys()
        for name in ("ease", "tafa_rank")
    )
    in_use = {"name", "model", "hide", "workers", "restarts", "valid_sample", "refit", "mlflow"}
    assert keys - ease == in_use | {"replace", "seen", "target"}
    assert keys & rank == {"scope", "older_by"}  # they are for articles
    assert "encoder" in ease - rank


def test_a_comparisons_keys_count_if_any_model_uses_them(prepared):
    data = Prepared.open(Location.of(prepared))
    for models, expected in ("[popular,ease]", {"epochs", "seeds"}), ("[ease,tafa]", set()):
        idle = idle_in_comparison(compose_config(CompareConfig, [f"models={models}"]), data, data)
        assert idle.keys() & {"epochs", "seeds"} == expected
