"""`tafa_rank` on a large catalogue: the sampled losses, and updates of only the touched rows."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from dist_rec.data.prepared import Sizes
from dist_rec.io.storage import Location
from dist_rec.models.layers.rows import RowTable
from dist_rec.models.tafa_rank.config import TafaRankConfig
from dist_rec.training.adam import RowAdam
from dist_rec.training.averaging import WeightAverage
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from dist_rec.training.world import World
from tests.helpers import SMALL_RANK, Quiet, metrics, run, task_for


def test_sampling_begins_by_itself_only_on_a_large_catalogue():
    assert [TafaRankConfig().drawn(Sizes(items=items)) for items in (32_768, 32_769)] == [0, 8192]
    assert TafaRankConfig(negatives=0).drawn(Sizes(items=10**6)) == 0


def mean_losses(prepared, negatives, draws, *words):
    """Of a step of three users, with and without the correction. They hide the same whatever is drawn."""
    task = task_for("tafa_rank", prepared, *SMALL_RANK, f"model.negatives={negatives}", *words)
    model, table, values = task.model.eval(), pa.concat_tables(task.everyone.in_order()), []
    if model.nce_head is not None:
        torch.nn.init.normal_(model.nce_head.weight, generator=torch.Generator().manual_seed(0))
    for seed in range(draws):
        rng = np.random.default_rng(seed)
        batch = task.step_batch(table.take(rng.permutation(150)[:3]), rng, np.random.default_rng([seed, 1]))
        values.append([model(batch).item(), model(batch._replace(chances=None)).item()])
    return np.mean(values, axis=0)


@pytest.mark.parametrize("words", [(), ("model.nce=100",)], ids=["softmax", "nce"])
def test_the_corrected_sample_estimates_the_whole_catalogues_loss(prepared, words):
    assert mean_losses(prepared, 5000, 2, *words) == pytest.approx(
        mean_losses(prepared, 0, 2, *words), rel=1e-5
    )
    (corrected, uncorrected), (whole, _) = (mean_losses(prepared, count, 150, *words) for count in (20, 0))
    assert corrected == pytest.approx(whole, rel=0.04) and uncorrected < 0.9 * whole


@pytest.mark.parametrize("seed", range(3))
def test_row_updates_equal_torchs_sparse_adam_and_a_plain_average(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"table": RowTable(torch.randn(30, 4), sparse=True)})
    plain = torch.nn.Embedding.from_pretrained(model.table.weight.clone(), freeze=False, sparse=True)
    fast, reference = (
        RowAdam(model, 0.1, World(torch.device("cpu")), {}),
        torch.optim.SparseAdam(plain.parameters(), 0.1),
    )
    average, mean = WeightAverage(model, 0.8, {}), plain.weight.detach().clone()
    for step in range(1, 60):
        rows, pulls = torch.randperm(30)[:5].sort().values, torch.randn(5, 4)
        reference.zero_grad()
        for read in model.table.rows, plain:
            (read(rows) - pulls).square().sum().backward()
        average.catch_up("table.weight", rows)
        fast.step(fast.gradients(), step)
        average.update(step)
        reference.step()
        mean.lerp_(plain.weight.detach(), 1 - min(0.8, step / (step + 9)))
        if step % 20 == 0:
            average = WeightAverage(model, 0.8, average.tensors())
    with average.applied():
        torch.testing.assert_close(model.table.weight.data, mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.table.weight.data, plain.weight.data, atol=1e-4, rtol=0)


def test_a_step_changes_only_the_rows_that_it_names(prepared, tmp_path):
    task = task_for("tafa_rank", prepared, *SMALL_RANK, "model.negatives=5", "batch_size=2", "model.nce=0.01")
    loop, tables = (
        Loop(task, Checkpoints(Location.of(tmp_path)), Quiet()),
        (task.model.free, task.model.nce_head),
    )
    for batch, count in list(task.batches(0))[:4]:
        before = [table.weight.clone() for table in tables]
        loop.step(batch, count)
        for table, old in zip(tables, before, strict=True):
            changed = set((table.weight != old).any(1).nonzero().flatten().tolist())
            assert changed and changed <= set(batch.rows.tolist()) and len(batch.rows) < 50
            assert table.weight.grad is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_as_the_whole_softmax_does(prepared, ranker, tmp_path, device):
    words = "model.negatives=10", "batch_size=10", "epochs=6", f"device={device}"
    run("train", "tafa_rank", f"data={prepared}", f"out={tmp_path}", *SMALL_RANK, *words)
    assert metrics(tmp_path)["valid"]["ndcg"]["mean"] > 0.93 * metrics(ranker)["valid"]["ndcg"]["mean"]
