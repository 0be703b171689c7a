"""The tuned TAFA equals the plain one, and follows the paper where it claims to."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.plain_tafa import PlainTafa, plain_batch, plain_layout
from dist_rec.core.devices import map_tensors
from dist_rec.core.packing import pack
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.histories import Histories
from dist_rec.nn.attention import Attention
from dist_rec.nn.decoder import nce_targets
from dist_rec.nn.lstm import BiLstm
from tests.helpers import SMALL_TAFA, task_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VARIANTS = [
    ["tafa"],
    ["tafa", "preset=tafa_paper", "model.l2=0.5"],
    ["tafa", "model.nce_root=1.2", "model.max_reviews=3", "model.max_words=2"],
    ["tafa_base"],
    ["tafa_base_nce"],
    ["tafa_base_review"],
    ["tafa_base_nce_review", "model.layers=2"],
]


def all_users(task):
    return pa.concat_tables(task.everyone.in_order())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_outputs_and_gradients_equal_the_plain_model(prepared, variant, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    task = task_for(variant[0], prepared, *SMALL_TAFA, *variant[1:], "model.dropout=0")
    model, users = task.model, Histories.from_table(all_users(task)).through("train")
    with torch.no_grad():  # at their initial scale, the attention scores hardly differ
        for weight in model.parameters():
            weight.normal_(0, 0.4)
    plain = PlainTafa(model.config, model.sizes, task.data.item_counts())
    plain.load_state_dict(plain_layout(model.state_dict()))
    reference = plain_batch(users, model.config, model.sizes)
    assert not model.reads_text or 0 in reference.counts

    batch = map_tensors(lambda tensor: tensor.to(device), model.to(device).batch(users, None))
    scores = model.queries(batch) @ model.item_matrix().T
    torch.testing.assert_close(scores.cpu(), plain.scores(reference), rtol=1e-4, atol=1e-4)

    (model(batch) / len(users)).backward()
    for group in model.parameter_groups():
        for weight in group["params"]:
            weight.grad += group.get("weight_decay", 0) * weight.detach()
    plain(reference).backward()
    gradients = plain_layout({name: weight.grad.cpu() for name, weight in model.named_parameters()})
    torch.testing.assert_close(
        gradients, {n: w.grad for n, w in plain.named_parameters()}, rtol=1e-3, atol=2e-5
    )


def test_a_user_is_encoded_the_same_in_any_batch(prepared):
    task = task_for("tafa", prepared, *SMALL_TAFA)
    table, model = all_users(task), task.model.eval()
    together = model.queries(task.batch(table, None))
    alone = torch.cat([model.queries(task.batch(table.slice(user, 1), None)) for user in range(len(table))])
    torch.testing.assert_close(alone, together)


def test_an_empty_batch_has_no_loss_and_can_be_stepped(prepared):
    task = task_for("tafa", prepared, *SMALL_TAFA)
    loss = task.model(task.batch(all_users(task).slice(0, 0), None))
    loss.backward()
    assert loss.item() == 0
    assert not task.model.mse_head.out.weight.grad.any()


def test_input_dropout_keeps_the_expected_input(prepared):
    task = task_for("tafa_base", prepared, *SMALL_TAFA, "model.dropout=0.25")
    encoder = task.model.preference.requires_grad_(False)
    encoder.weight.fill_(1), encoder.bias.zero_()
    bags = task.batch(all_users(task), None).positives
    kept = encoder(bags)[:, 0] * 0.75
    torch.testing.assert_close(kept, kept.round())
    assert kept.sum() / len(bags.items) == pytest.approx(0.75, abs=0.04)


def test_nce_targets():
    counts = np.array([1, 3, 6])
    assert nce_targets(counts, 8, "paper", 1).tolist() == pytest.approx([math.log(10 / n) for n in counts])
    assert nce_targets(counts, 8, "released", 1.2).tolist() == pytest.approx(
        [math.log(8), math.log(8 / 3**1.2), 0]
    )


def test_word_vectors_start_from_the_prepared_ones_and_are_trained(prepared):
    task = task_for("tafa", prepared, *SMALL_TAFA)
    words = task.model.reviews.words
    assert np.array_equal(words.detach(), task.data.word_vectors())
    task.model(task.batch(all_users(task), None)).backward()
    assert words.grad[1:].any() and not words.grad[0].any()


@pytest.mark.parametrize("seed", range(12))
def test_both_lstm_paths_equal_torchs_lstm_on_each_sequence_alone(seed):
    torch.set_num_threads(1 + seed % 5)
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    lists = [rng.integers(0, 9, rng.integers(1, seed + 2)).tolist() for _ in range(1 + 35 * seed)]
    layout, lstm, table = pack(Ragged.from_lists(lists)), BiLstm(5, 3), torch.randn(9, 5, requires_grad=True)
    alone = [lstm(table[lists[number]])[0] for number in layout.order]
    expected = torch.nn.utils.rnn.pack_sequence(alone).data
    probe, inputs = torch.randn_like(expected), [table, *lstm.parameters()]
    gradients = torch.autograd.grad(expected, inputs, probe)
    for path in lstm.cpu_states, lstm.library_states:
        found = path(table[layout.distinct], layout)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            torch.autograd.grad(found, inputs, probe), gradients, rtol=1e-4, atol=1e-5 * (1 + seed)
        )
    assert torch.get_num_threads() == 1 + seed % 5


def test_the_cpu_lstm_saturates_and_passes_nan_on():
    lstm, rows = BiLstm(1, 8), torch.cat([torch.logspace(-4, 4, 200), torch.tensor([torch.nan])])[:, None]
    layout = pack(Ragged.from_lists([[n, n] for n in range(201)]))
    found = lstm.cpu_states(rows, layout)
    torch.testing.assert_close(found, lstm.library_states(rows, layout), equal_nan=True, rtol=0, atol=2e-6)
    assert found[200].isnan().all()


@pytest.mark.parametrize(("inputs", "dim", "threads"), [(50, 64, 2), (16, 40, 5), (70, 16, 1)])
def test_the_cpu_kernels_equal_torch_at_full_widths_and_leave_nothing_behind(inputs, dim, threads):
    """Each batch finds the memory of the one before, and two wait for their gradients at once."""
    torch.set_num_threads(threads)
    torch.manual_seed(dim)
    rng, table = np.random.default_rng(dim), torch.randn(200, inputs, requires_grad=True)
    lstm, attention = BiLstm(inputs, dim), Attention(2 * dim)
    contexts = torch.randn(66, 2 * dim, requires_grad=True)
    weights = [table, contexts, *lstm.parameters(), *attention.parameters()]

    def pooled(layouts, states_of, attend):
        states = [states_of(table[layout.distinct], layout) for layout in layouts]
        return torch.cat(list(map(attend, states, layouts, [contexts, None])))

    for counts in [66], [66, 140], [66, 3]:
        lengths = [rng.integers(1, 9, count) for count in counts]
        layouts = [pack(Ragged.from_lengths(rng.integers(200, size=part.sum()), part)) for part in lengths]
        found = pooled(layouts, lstm.cpu_states, attention)
        expected = pooled(layouts, lstm.library_states, attention.library_sums)
        probe = torch.randn_like(expected)
        torch.testing.assert_close(found, expected)
        gradients = (torch.autograd.grad(one, weights, probe) for one in (found, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-5)
        with torch.no_grad():
            assert torch.equal(pooled(layouts, lstm.cpu_states, attention), found)
