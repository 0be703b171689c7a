"""The commands and the API give on a GPU what they give on a CPU, and seldom cross between the two."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

from dist_rec import load
from dist_rec.commands.export.item_lists import ItemLists
from dist_rec.core.devices import local_device, on_device
from dist_rec.core.ragged import Ragged
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from tests.helpers import (
    SMALL_NEXT,
    SMALL_POLAR,
    SMALL_TAFA,
    Quiet,
    exported_lists,
    metrics,
    run,
    saved_items,
    task_for,
    write_csv,
)

pytestmark = pytest.mark.gpu
DEVICES = "cuda", "cpu"
USERS = [f"listener-{number:04d}" for number in range(3, 43)]


@pytest.fixture(scope="module")
def on_gpu(prepared, catalogued, prepared_articles, tmp_path_factory):
    """Trains a MODEL with `device=cuda`, once."""
    words = {
        "tafa": [f"data={prepared}", *SMALL_TAFA, "epochs=2"],
        "tafa_rank": [f"data={prepared}", "model.dim=16", "model.text_dim=12", "epochs=1"],
        "tafa_next": [f"data={catalogued}", *SMALL_NEXT, "epochs=1", "refit=false"],
        "ease": [f"data={prepared}", "model.l2=30"],
        "rp3beta": [f"data={prepared}"],
        "polar": [f"data={prepared_articles}", *SMALL_POLAR, "model.terms=16", "epochs=1"],
        "polar_hybrid": [
            f"data={prepared_articles}",
            *SMALL_POLAR,
            "model.terms=16",
            "model.dim=16",
            "epochs=1",
        ],
    }
    folder = tmp_path_factory.mktemp("on_gpu")

    def trained(name):
        if not (folder / name).exists():
            given = words.get(name, [f"data={prepared_articles}"])
            run("train", name, *given, "device=cuda", f"out={folder / name}")
        return folder / name

    return trained


def assert_same_rows(found, expected):
    assert found.num_rows and found.drop_columns("score") == expected.drop_columns("score")
    assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), rel=1e-3, abs=1e-4)


def test_tafa_trains_and_exports_on_a_gpu(on_gpu, reviews_file, tmp_path):
    folder = on_gpu("tafa")
    first, last = (epoch["loss"] for epoch in metrics(folder)["history"])
    assert last < first
    for what in "top_k", "neighbours":
        files = [tmp_path / f"{what}_{device}.parquet" for device in DEVICES]
        for device, file in zip(DEVICES, files, strict=True):
            run("export", f"run={folder}", f"what={what}", "k=5", f"device={device}", f"out={file}")
        assert_same_rows(*map(pq.read_table, files))
    lists = exported_lists(tmp_path / "top_k_cuda.parquet")
    assert len(lists) == 150 and {len(listed) for listed in lists.values()} == {5}
    assert not any(row["item_id"] in lists[row["user_id"]] for row in pq.read_table(reviews_file).to_pylist())


def test_articles_export_on_a_gpu(on_gpu, tmp_path):
    queries = write_csv(tmp_path / "q.csv", [{"query_id": "climate-012", "user_id": "u"}])
    clicks = write_csv(tmp_path / "f.csv", [{"user_id": "u", "article_id": "climate-030", "label": 1}])
    words = f"run={on_gpu('polar_hybrid')}", f"queries={queries}", f"feedback={clicks}", "k=5", "pool=20"
    for device in DEVICES:
        run("export", *words, f"device={device}", f"out={tmp_path / device}.parquet")
    assert_same_rows(*(pq.read_table(tmp_path / f"{device}.parquet") for device in DEVICES))


@pytest.mark.parametrize("name", ["tafa", "tafa_next", "ease", "rp3beta", "polar_hybrid"])
def test_evaluate_gives_the_cpus_metrics(name, on_gpu, tmp_path):
    for device in DEVICES:
        run("evaluate", f"run={on_gpu(name)}", f"device={device}", f"out={tmp_path / device}.json")
    found, expected = (json.loads((tmp_path / f"{device}.json").read_text())["test"] for device in DEVICES)
    assert found and found == {key: pytest.approx(value, abs=2e-3) for key, value in expected.items()}


@pytest.mark.parametrize(("name", "figure"), [("tafa", "explanation"), ("polar", "metrics")])
def test_a_report_is_made_on_a_gpu(name, figure, on_gpu, tmp_path):
    pytest.importorskip("matplotlib")
    run("report", f"run={on_gpu(name)}", "device=cuda", "sample=20", f"out={tmp_path / 'report.html'}")
    assert figure in {entry["key"] for entry in json.loads((tmp_path / "report.json").read_text())["figures"]}


@pytest.mark.parametrize("name", ["tafa", "tafa_rank", "tafa_next", "ease", "rp3beta"])
def test_the_item_api_gives_the_cpus_results(name, on_gpu):
    gpu, cpu = (load(on_gpu(name), device=device) for device in DEVICES)
    items = cpu.recommend(USERS[0], 30).table["item_id"].to_pylist()
    history = [{"item_id": item, "rating": 5, "text": "a warm saxophone"} for item in items[:3]]
    calls = [
        lambda model: model.recommend([*USERS[:4], "listener-0002", "nobody"], 5),
        lambda model: model.recommend(
            USERS[:4], 5, allow=items, deny=items[:2], exclude={USERS[0]: items[2]}
        ),
        lambda model: model.recommend_new(history, 5),
    ]
    if name.startswith("tafa"):
        calls += [lambda model: model.similar_items(items[:3]), lambda model: model.similar_users(USERS[:3])]
    for call in calls:
        assert_same_rows(call(gpu).table, call(cpu).table)
    explained = [model.explain(USERS[0], items[0]).score for model in (gpu, cpu)]
    assert explained[0] == pytest.approx(explained[1], rel=1e-3)


@pytest.mark.parametrize("name", ["polar", "polar_hybrid"])
def test_the_article_api_gives_the_cpus_results(name, on_gpu):
    gpu, cpu = (load(on_gpu(name), device=device, pool=10) for device in DEVICES)
    support = {"climate-030": 1, "robotics-009": 0}
    for call in (
        lambda model: model.related("climate-012", 5, support=support, deny="climate-013"),
        lambda model: model.related("climate-012", candidates=["climate-030", "genetics-003"]),
        lambda model: model.related_to_text("glacier drought rain", 5, support=support),
        lambda model: model.similar_articles("climate-012"),
    ):
        assert_same_rows(call(gpu).table, call(cpu).table)
    explained = [model.explain("climate-012", "genetics-003", support=support).score for model in (gpu, cpu)]
    assert explained[0] == pytest.approx(explained[1], rel=1e-3)


# `ease` sends its users' positives too, and `rp3beta` never leaves the host.
@pytest.mark.parametrize(("name", "crossings"), [("tafa", (1, 1)), ("ease", (2, 1)), ("rp3beta", (0, 0))])
@pytest.mark.parametrize("block_users", [4, 20])
def test_a_filtered_export_crosses_equally_often_for_each_block(
    name, crossings, block_users, on_gpu, counting, monkeypatch, tmp_path
):
    folder, blocks, counted = on_gpu(name), ItemLists.blocks, []
    items = saved_items(folder)["item_id"].to_pylist()
    tables = {
        "users": [{"user_id": user} for user in USERS],
        "allow": [{"item_id": item} for item in items[::2]],
        "deny": [{"item_id": item} for item in items[::3]],
        "exclude": [{"user_id": user, "item_id": item} for n, user in enumerate(USERS) for item in items[:n]],
    }

    def counted_blocks(job, part):
        job.block_lists = block_users
        lists = blocks(job, part)
        for _ in range(len(USERS) // block_users):
            with counting() as counts:
                block = next(lists)
            counted.append(counts)
            yield block

    words = [f"{key}={write_csv(tmp_path / f'{key}.csv', rows)}" for key, rows in tables.items()]
    words += [f"run={folder}", "k=5"]
    run("export", *words, "device=cpu", f"out={tmp_path / 'cpu.parquet'}")
    monkeypatch.setattr(ItemLists, "blocks", counted_blocks)
    run("export", *words, "device=cuda", f"out={tmp_path / 'cuda.parquet'}")
    assert_same_rows(*(pq.read_table(tmp_path / f"{device}.parquet") for device in DEVICES))
    later = counted[1:]  # the first may also send the allowed items
    assert {(c.copies_to_device, c.syncs.total()) for c in later} == {crossings}, str(later[0])


@pytest.mark.parametrize("name", ["bm25", "wmd", "doc2vec"])
def test_a_model_that_scores_on_the_host_stays_there(name, on_gpu, counting):
    pytest.importorskip({"wmd": "ot", "doc2vec": "gensim"}.get(name, "scipy"))
    folder = on_gpu(name)
    with counting() as counts:
        found = load(folder, device="cuda").related("climate-012", candidates=["climate-030", "genetics-003"])
    assert len(found.table) == 2
    assert counts.bytes_to_device == 0 and not counts.ops, str(counts)


def test_a_new_text_does_not_fetch_the_word_vectors_again(on_gpu, counting):
    model = load(on_gpu("polar"), device="cuda")._engine.model
    tokens = Ragged.from_lists([[1, 2, 3]])
    first = model.embedding(tokens)
    with counting() as counts:
        assert (model.embedding(tokens) == first).all()
    assert not counts.syncs, str(counts)


@pytest.mark.parametrize(
    ("name", "precision", "in_training"),
    [("tafa", "fp32", "ieee"), ("polar", "fp32", "ieee"), ("duet", "fp32", "ieee"), ("tafa", "bf16", "tf32")],
)
def test_cudnn_uses_tf32_only_to_train_in_mixed_precision(
    name, precision, in_training, prepared, prepared_articles, monkeypatch, tmp_path
):
    cudnn, seen = torch.backends.cudnn, {"forward": set(), "backward": set(), "scoring": set()}

    def watch(module, function, setting):
        real = getattr(module, function)

        def watched(*args, **kwargs):
            result = real(*args, **kwargs)
            output = result[0] if isinstance(result, tuple) else result
            seen["forward" if output.requires_grad else "scoring"].add(setting.fp32_precision)
            if output.requires_grad:
                output.register_hook(lambda gradient: seen["backward"].add(setting.fp32_precision))
            return result

        monkeypatch.setattr(module, function, watched)

    watch(F, "conv1d", cudnn.conv)
    watch(F, "conv2d", cudnn.conv)
    watch(torch._VF, "lstm", cudnn.rnn)
    data, words = (prepared, SMALL_TAFA) if name == "tafa" else (prepared_articles, [])
    world = World(local_device("cuda"))
    task = task_for(name, data, *words, "batch_size=4", f"precision={precision}", world=world)
    loop = Loop(task, Checkpoints(Location.of(tmp_path)), Quiet())
    batch, count = next(on_device(task.batches(0), world.device))
    loop.backward(batch, count)
    with torch.no_grad():
        model = task.model.eval()
        if name == "tafa":
            model.queries(batch)
        else:
            model.score_pairs(Ragged.from_lists([[1, 2, 3], [2, 4]]), np.array([0]), np.array([1]))
    assert seen == {"forward": {in_training}, "backward": {in_training}, "scoring": {"ieee"}}
    assert cudnn.allow_tf32  # the caller's own setting is back


def test_a_server_on_a_gpu_takes_one_worker(refused):
    pytest.importorskip("fastapi")
    assert "a GPU takes one worker" in refused("serve", "run=unread", "workers=2")
