"""A sentence encoder is pinned when it first encodes, is given its prompts, and is verified later."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import dist_rec
from dist_rec.core.errors import DistRecError
from dist_rec.data.text import sentences
from dist_rec.data.text.encoder_pins import pinned
from tests.helpers import manifest, run
from tests.serving import server

TEXT = "warm swing"


def copy_with(encoder, folder, **settings):
    shutil.copytree(encoder, folder, dirs_exist_ok=True)
    file = folder / "config_sentence_transformers.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return str(folder)


def encoded(encoder, text, **more):
    return sentences.sentence_vectors(str(encoder), pa.array([text]), "cpu", **more)


def test_declared_prompts_are_applied_by_role(word_encoder, tmp_path):
    folder = copy_with(word_encoder, tmp_path / "own", prompts={"query": "the ", "document": "and "})
    assert np.array_equal(encoded(pinned(folder), TEXT), encoded(word_encoder, f"and {TEXT}"))
    assert np.array_equal(encoded(pinned(folder), TEXT, is_query=True), encoded(word_encoder, f"the {TEXT}"))
    assert not np.allclose(encoded(pinned(folder), TEXT), encoded(word_encoder, TEXT))


def test_e5_gets_its_prefix_except_under_the_name_that_a_release_stored(word_encoder, tmp_path):
    folder = copy_with(word_encoder, tmp_path / "e5-small-v2")
    assert np.array_equal(encoded(pinned(folder), TEXT), encoded(word_encoder, f"query: {TEXT}"))
    assert np.array_equal(encoded(folder, TEXT), encoded(word_encoder, TEXT))
    assert not np.allclose(encoded(folder, TEXT), encoded(pinned(folder), TEXT))


@pytest.mark.parametrize("name", ["polar_hybrid", "sentence_encoder"])
def test_a_model_takes_a_copy_of_its_encoder_and_refuses_another(
    name, article_folder, word_encoder, tmp_path
):
    folder = copy_with(word_encoder, tmp_path / "encoder")
    settings = {"model": {"encoder": folder}}
    if name == "polar_hybrid":
        settings = {"encoder": folder, "epochs": 1, "vector_dim": 8, "model": {"dim": 8}, "refit": False}
    model = dist_rec.fit(name, article_folder, out=tmp_path / "run", device="cpu", **settings)
    before = model.related_to_text(TEXT).table
    shutil.rmtree(folder)
    copy_with(word_encoder, tmp_path / "encoder")
    sentences._load.cache_clear()
    with server(tmp_path / "run"):
        assert sentences._load.cache_info().currsize == 1  # before any request
    assert model.related_to_text(TEXT).table == before
    copy_with(word_encoder, tmp_path / "encoder", prompts={"document": "and "})
    sentences._load.cache_clear()
    with pytest.raises(DistRecError, match="no longer the sentence encoder"):
        model.related_to_text(TEXT)
    with pytest.raises(DistRecError, match="no longer the sentence encoder"), server(tmp_path / "run"):
        pass


def test_prepared_data_is_known_by_its_encoders_plain_name(article_folder, word_encoder, tmp_path):
    words = f"encoder={word_encoder}", "vectors=none"
    run("prepare", f"data={article_folder}", *words, f"out={tmp_path}")
    assert manifest(tmp_path)["options"]["encoder"] == pinned(str(word_encoder))
    run("prepare", f"data={tmp_path}", *words)


# In a process of its own, since the hub's client reads its settings once.
AFTER_A_NEW_COMMIT = """
import sys, pathlib, numpy, pyarrow
from dist_rec.data.text.encoder_pins import pinned
from dist_rec.data.text.sentences import sentence_vectors

trained_with = pinned("maker/words")
pathlib.Path(sys.argv[1]).write_text("b" * 40)
for encoder in trained_with, pinned("maker/words"):
    print(encoder, sentence_vectors(encoder, pyarrow.array([sys.argv[2]]), "cpu")[0, 0].item())
"""


@pytest.mark.slow
def test_a_hub_name_stays_at_the_commit_that_it_was_pinned_to(word_encoder, tmp_path):
    repository = tmp_path / "models--maker--words"
    copy_with(word_encoder, repository / "snapshots" / ("a" * 40))
    copy_with(word_encoder, repository / "snapshots" / ("b" * 40), prompts={"document": "and "})
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", AFTER_A_NEW_COMMIT, repository / "refs" / "main", TEXT]
    assert subprocess.check_output(command, env=env, text=True).splitlines() == [
        f"maker/words@{'a' * 40} {encoded(word_encoder, TEXT)[0, 0].item()}",
        f"maker/words@{'b' * 40} {encoded(word_encoder, f'and {TEXT}')[0, 0].item()}",
    ]
