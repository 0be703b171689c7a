"""Odd paths, damaged files, too little memory, a read-only install and bots."""

import importlib.util
import os
import pickle
import random
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from omegaconf import OmegaConf
from scipy.sparse import csr_array

import dist_rec
from dist_rec.commands.command import model_command_config
from dist_rec.config import PrepareConfig, TrainConfig
from dist_rec.config.composition import compose_config, with_values
from dist_rec.core.errors import actionable, memory_advice
from dist_rec.core.sparse import scaled_rows
from dist_rec.data.text import sentences
from dist_rec.models import item_products as products
from dist_rec.storage.storage import Location
from tests.helpers import ROOT, SMALL_RANK, run, same_weights, write_csv

ROWS = [{"user_id": f"u{user}", "item_id": f"i{(user + n) % 9}"} for user in range(12) for n in range(5)]


@pytest.mark.parametrize("name", ["${", "${name}"])
def test_paths_may_hold_what_looks_like_an_interpolation(tmp_path, monkeypatch, name):
    (folder := tmp_path / name).mkdir()
    monkeypatch.chdir(folder)
    data = write_csv(folder / "likes.csv", ROWS)
    run("train", "popular", f"data={data}", f"out={folder / 'run'}", "device=cpu")
    assert OmegaConf.load(folder / "run" / "config.yaml").data == str(data)
    run("export", f"run={folder / 'run'}", f"users={data}", "out=${top.csv", "k=1")
    dist_rec.fit("popular", data, out=folder / "fitted", device="cpu")
    assert sorted(os.listdir(folder)) == ["${top.csv", ".${top.csv.dist_rec", "fitted", "likes.csv", "run"]


def test_any_text_survives_composition():
    rng, pieces = random.Random(0), ["${", "}", "\\", "$", "a", " ", "/", ":", "'"]
    for _ in range(15):
        text = "x${no" + "".join(rng.choices(pieces, k=6))
        config = compose_config(PrepareConfig, [f"data={text}", f"columns.text={text}"])
        config = with_values(config, {"out": text})
        assert (config.data, config.columns["text"], config.out) == (text, text, text)


def test_an_interpolation_that_resolves_is_one(monkeypatch):
    monkeypatch.setenv("RUNS", "runs")
    words = ["popular", "out=${oc.env:RUNS}/${name}-${seed}", "seed=${split_seed}", "split_seed=4"]
    assert model_command_config(TrainConfig, words).out == "runs/popular-4"


@pytest.fixture(scope="module")
def one_epoch(prepared, tmp_path_factory):
    out = tmp_path_factory.mktemp("one_epoch")
    run("train", "tafa_rank", f"data={prepared}", f"out={out}", "epochs=1", *SMALL_RANK)
    return out


@pytest.mark.parametrize(
    "file, content",
    [
        ("epoch-*/_manifest.json", b""),
        ("epoch-*/_manifest.json", b'{"format": "dist_rec.checkpoint"}'),
        ("epoch-*/optimizer.safetensors", b"cut"),
        ("best-*", None),
    ],
)
def test_a_damaged_checkpoint_names_a_remedy_that_works(
    prepared, one_epoch, tmp_path, refused, file, content
):
    out = shutil.copytree(one_epoch, tmp_path / "run")
    (out / "metrics.json").unlink()
    [damaged] = (out / "checkpoints").glob(file)
    damaged.unlink() if content is None else damaged.write_bytes(content)
    words = "train", "tafa_rank", f"data={prepared}", f"out={out}", "epochs=1", *SMALL_RANK
    assert f"delete {out / 'checkpoints'} to train from the start" in refused(*words)
    if content is None:
        shutil.rmtree(out / "checkpoints")
        run(*words)
        assert same_weights(out, one_epoch)


def test_a_damaged_block_of_sentence_vectors_is_encoded_again(tmp_path, monkeypatch):
    class Lengths:
        def encode(self, texts, **_):
            return np.array([[len(text), 1.0] for text in texts])

    monkeypatch.setattr(sentences, "_load", lambda *_: Lengths())
    arguments = "lengths", pa.array(["a", "bcd"]), "cpu", Location.of(tmp_path)
    sentences.sentence_vectors(*arguments)
    [block] = tmp_path.iterdir()
    whole = block.read_bytes()
    block.write_bytes(whole[:50])
    assert sentences.sentence_vectors(*arguments).tolist() == [[1, 1], [3, 1]]
    assert block.read_bytes() == whole


def too_much(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "place, words, advice",
    [
        ("data.prepare.texts.tokenize_column", ["prepare", "split_seed=91"], "lower shard_rows"),
        ("data.prepare.texts.write_vocabulary", ["prepare", "split_seed=91"], "lower max_vocabulary"),
        ("training.loop.Loop.step", ["train", "tafa_rank", *SMALL_RANK], "lower batch_size"),
        ("models.baselines.items.item_item.Ease.solve", ["train", "ease"], "raise k_core"),
        ("commands.export.job.write_lists", ["export"], "lower k"),
        ("commands.export.run.open_saved", ["export"], "use a machine with more"),
    ],
)
def test_advice_on_memory_fits_what_ran_out(
    prepared, one_epoch, tmp_path, monkeypatch, refused, place, words, advice
):
    monkeypatch.setattr(f"dist_rec.{place}", too_much)
    likes = write_csv(tmp_path / "likes.csv", ROWS)
    given = {"prepare": f"data={likes}", "train": f"data={prepared}", "export": f"run={one_epoch}"}
    said = refused(*words, given[words[0]], f"out={tmp_path / 'out'}")
    assert "out of memory" in said and advice in said
    assert ("batch_size" in said) == ("batch_size" in advice)


def test_the_innermost_advice_on_memory_reaches_another_process():
    with pytest.raises(MemoryError) as raised, memory_advice("a", "outer"), memory_advice("b", "inner"):
        np.empty(2**60, np.uint8)
    assert "while b; inner" in str(actionable(pickle.loads(pickle.dumps(raised.value))))


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Import a module with one cached kernel afresh, as a new process would."""
    numba = pytest.importorskip("numba")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = tmp_path / "kernel.py"
    source.write_text(
        "from dist_rec.kernels.compiled import njit\n@njit(cache=True)\ndef twice(x): return 2 * x\n"
    )

    def load():
        spec = importlib.util.spec_from_file_location("kernel", source)
        monkeypatch.setitem(sys.modules, "kernel", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.twice

    return load


def test_kernels_run_where_no_cache_can_be_written(import_kernel, tmp_path, monkeypatch):
    # A file in the place of each folder stops root too, which permissions would not.
    for name in "__pycache__", "home":
        (tmp_path / name).touch()
    for variable in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    kernel = import_kernel()
    assert kernel(2) == 4 and kernel.stats.cache_path is None


def test_a_kernel_is_compiled_again_when_a_file_that_it_includes_changes(import_kernel, tmp_path):
    source, included = tmp_path / "kernel.py", tmp_path / "included.py"
    source.write_text(source.read_text().replace("cache=True", f"cache=True, includes=[{str(included)!r}]"))
    hits = []
    for content in "old", "old", "new":
        included.write_text(content)
        kernel = import_kernel()
        assert kernel(2) == 4
        hits.append(kernel.stats.cache_hits.total())
    assert hits == [0, 1, 0]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_kernel_cache_is_rebuilt(import_kernel, tmp_path, suffix):
    assert import_kernel()(2) == 4
    [entry] = tmp_path.glob(f"__pycache__/*.{suffix}")
    os.truncate(entry, 20)
    for hits in 0, 1:
        kernel = import_kernel()
        assert kernel(2) == 4 and sum(kernel.stats.cache_hits.values()) == hits


def test_every_kernel_uses_that_decorator():
    sources = {file.name: file.read_text() for file in (ROOT / "dist_rec").rglob("*.py")}
    users = [text for text in sources.values() if "njit(" in text]
    assert users and not [text for text in users if "numba import njit" in text]


def walk_with_bots(rng, items, histories):
    """RP3beta's two factors, for ordinary users and some with these long histories."""
    rows = [rng.choice(items, size, replace=False) for size in [*rng.integers(1, 9, 200), *histories]]
    cells = np.ones(sum(map(len, rows)), np.float32), np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    likes = csr_array(cells, shape=(len(rows), items))
    fans = likes.T.tocsr()
    left, right = (scaled_rows(one, np.maximum(np.diff(one.indptr), 1) ** -0.5) for one in (fans, likes))
    right.data *= (np.diff(fans.indptr)[right.indices] ** -0.2).astype(np.float32)
    return left, right


@pytest.mark.parametrize("histories", [[], [150], [90, 120, 60, 41]])
@pytest.mark.parametrize("weighted", [False, True])
def test_long_histories_give_the_neighbours_of_the_plain_product(monkeypatch, histories, weighted):
    monkeypatch.setattr(products, "_LONG_HISTORY", 40)
    monkeypatch.setattr(products, "_BLOCK_ROWS", 16)
    left, right = walk_with_bots(rng := np.random.default_rng(len(histories)), 150, histories)
    if weighted:
        left.data *= rng.integers(1, 3, left.nnz)
    plain = left.toarray() @ right.toarray()
    np.fill_diagonal(plain, 0)
    found = products.strongest_products(left, right, 25).toarray()
    np.testing.assert_allclose(found[found > 0], plain[found > 0], rtol=1e-5)
    np.testing.assert_allclose(np.sort(found)[:, -25:], np.sort(plain)[:, -25:], rtol=1e-5)
    assert found.dtype == np.float32 and np.count_nonzero(found, axis=1).max() == 25


def test_the_pairs_that_are_formed_grow_with_a_bots_history_and_not_its_square(monkeypatch):
    formed, real = [], products.strongest
    monkeypatch.setattr(products, "strongest", lambda block, n: formed.append(block.nnz) or real(block, n))
    products.strongest_products(*walk_with_bots(np.random.default_rng(0), 8000, [8000, 6000]), 10)
    assert sum(formed) < 8000 * 15
