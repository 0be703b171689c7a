"""`tafa_rank` on a large catalogue: the sampled losses, and updates of only the touched rows."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from dist_rec.data.prepared import Sizes
from dist_rec.models.tafa_next.config import TafaNextConfig
from dist_rec.models.tafa_next.negatives import STRIDE, NegativeSampler
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.tables import RowGradient, RowTable, distinct, read_rows
from dist_rec.storage.storage import Location
from dist_rec.training.adam import RowAdam
from dist_rec.training.averaging import WeightAverage
from dist_rec.training.checkpoints import Checkpoints
from dist_rec.training.loop import Loop
from tests.helpers import SMALL_RANK, Quiet, metrics, run, task_for


def test_sampling_begins_by_itself_only_on_a_large_catalogue():
    drawn = [TafaNextConfig().drawn(Sizes(items=items)) for items in (8192, 8193, 40_000, 10**6)]
    assert drawn == [0, 1024, 5000, 8192]
    assert TafaNextConfig(negatives=0).drawn(Sizes(items=10**6)) == 0


@pytest.mark.parametrize("count", [1, 7, 39, 40, 99])
def test_negatives_are_distinct_and_come_as_often_as_their_chances_say(count):
    rng = np.random.default_rng(count)
    sampler = NegativeSampler(rng.pareto(0.4, 40), count, torch.device("cpu"))
    offsets = torch.linspace(0, STRIDE - 1, 2000, dtype=torch.float64).long()
    drawn = torch.stack([sampler.draw(offset) for offset in offsets])
    assert drawn.shape[1] == min(count, 40) and (drawn.diff() > 0).all()
    assert torch.bincount(drawn.flatten(), minlength=40) / 2000 == pytest.approx(sampler.chances, abs=2e-3)
    partition = Partition(40, 0, 3)
    owned = torch.nn.functional.one_hot(partition.owners(drawn)).sum(1)
    assert owned.max() <= sampler.most_of_one_owner(partition)


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("seed", range(3))
def test_distinct_numbers_go_to_their_owners_places(seed, ranks):
    numbers = torch.randint(23, (30,), generator=torch.Generator().manual_seed(seed))
    partition = Partition(23, 0, ranks)
    found, places = distinct(numbers, partition, 23)
    assert torch.equal(found[places], numbers) and torch.equal(found[found >= 0], numbers.unique())
    bounds = torch.tensor(partition.bounds)
    assert ((bounds[places // 23] <= numbers) & (numbers < bounds[places // 23 + 1])).all()


def mean_losses(prepared, negatives, draws, *words):
    """Of a step of three users, with and without the correction. They hide the same whatever is drawn."""
    task = task_for("tafa_rank", prepared, *SMALL_RANK, f"model.negatives={negatives}", *words)
    model, table, values = task.model.eval(), pa.concat_tables(task.everyone.in_order()), []
    if model.nce_head is not None:
        torch.nn.init.normal_(model.nce_head.weight, generator=torch.Generator().manual_seed(0))
    for seed in range(draws):
        rng = np.random.default_rng(seed)
        step = task.batch(table.take(rng.permutation(150)[:3]), rng)
        certain = step.negatives and step.negatives._replace(chances=torch.ones_like(step.negatives.chances))
        values.append([model(step).item(), model(step._replace(negatives=certain)).item()])
    return np.mean(values, axis=0)


@pytest.mark.parametrize("words", [(), ("model.nce=100",)], ids=["softmax", "nce"])
def test_the_corrected_sample_estimates_the_whole_catalogues_loss(prepared, words):
    words = *words, "model.item_text=false"  # a sampled model holds the items' text in half precision
    assert mean_losses(prepared, 5000, 2, *words) == pytest.approx(
        mean_losses(prepared, 0, 2, *words), rel=1e-5
    )
    (corrected, uncorrected), (whole, _) = (mean_losses(prepared, count, 100, *words) for count in (20, 0))
    assert corrected == pytest.approx(whole, rel=0.04) and uncorrected < 0.9 * whole


@pytest.mark.parametrize("seed", range(3))
def test_row_updates_equal_dense_adam_without_momentum_and_a_plain_average(seed):
    """With one column, a row's second moment is its weight's."""
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"table": RowTable(1)})
    model.table.fill(torch.randn(30, 1), sparse=True)
    plain = model.table.weight.detach().clone().requires_grad_()
    fast, reference = RowAdam(model, {}, 0), torch.optim.Adam([plain], 0.01, betas=(0.0, 0.999))
    average, mean = WeightAverage(model, 0.8, {}), plain.detach().clone()
    for step in range(1, 60):
        rows, slopes = torch.randperm(30)[:5], torch.randn(5, 1)
        plain.grad = torch.zeros(30, 1).index_copy(0, rows, slopes)
        padded = torch.tensor([0, 1, 2, 3, 4, 0, 0])
        gradient = RowGradient(rows[padded], slopes[padded], torch.arange(7) < 5)
        average.follow("table.weight", gradient.rows, fast.step("table.weight", gradient, 0.01, step))
        average.update(step)
        reference.step()
        mean.lerp_(plain.detach(), 1 - min(0.8, step / (step + 9)))
        if step % 20 == 0:
            fast, average = RowAdam(model, fast.moments, step), WeightAverage(model, 0.8, average.tensors())
    with average.applied():
        torch.testing.assert_close(read_rows(model.table, slice(None)), mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(read_rows(model.table, slice(None)), plain.data, atol=1e-5, rtol=0)


def test_a_step_changes_only_the_rows_that_it_names(prepared, tmp_path):
    task = task_for("tafa_rank", prepared, *SMALL_RANK, "model.negatives=5", "batch_size=2", "model.nce=0.01")
    loop = Loop(task, Checkpoints(Location.of(tmp_path)), Quiet())
    tables = task.model.free, task.model.nce_head
    for batch, count in list(task.batches(0))[:4]:
        before, named = [table.weight.clone() for table in tables], set(batch.users.rows.numbers.tolist())
        loop.step(batch, count)
        for table, old in zip(tables, before, strict=True):
            changed = set((table.weight != old).any(1).nonzero().flatten().tolist())
            assert changed and changed <= named and len(named) < 50
            assert table.weight.grad is None


def test_an_item_costs_under_3_kb_with_the_widths_of_a_million_items(prepared, tmp_path):
    task = task_for("tafa_rank", prepared, "model.negatives=5", "device=cpu")
    loop = Loop(task, Checkpoints(Location.of(tmp_path)), Quiet())
    held = [
        *task.model.tensors().values(),
        *loop.row_optimizer.moments.values(),
        *loop.average.tensors().values(),
    ]
    per_item = sum(value.nbytes for value in held if value.shape[:1] == (96,)) / 96
    more_axes = task.model.config.neighbours(Sizes(items=10**6)) - task.model.widths["neighbours"]
    assert 2000 < per_item + more_axes * task.model.statistics["neighbour_inputs"].element_size() < 2500


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_as_the_whole_softmax_does(prepared, ranker, tmp_path, device):
    words = "model.negatives=10", "batch_size=10", "epochs=6", f"device={device}"
    run("train", "tafa_rank", f"data={prepared}", f"out={tmp_path}", *SMALL_RANK, *words)
    assert metrics(tmp_path)["valid"]["ndcg"]["mean"] > 0.93 * metrics(ranker)["valid"]["ndcg"]["mean"]
