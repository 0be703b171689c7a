"""The tuned POLAR equals the plain one."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.plain_polar import PlainPolar, padded, plain_layout
from dist_rec.core.devices import map_tensors
from dist_rec.models.polar import cnn
from dist_rec.models.polar import network as polar
from tests.helpers import task_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VARIANTS = [
    ["polar"],
    ["polar", "model.loss=hinge", "model.terms=11", "model.alpha=0", "model.beta=1"],
    ["polar_loc", "model.terms=24"],
    ["polar_glo"],
]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for device in "cpu", "cuda":
        monkeypatch.setitem(cnn._TILE_CELLS, device, 1500)
        monkeypatch.setitem(polar._BLOCK_TOKENS, device, 400)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def unsettled(folder, name, *words):
    """A model whose batch norms are far from the identity, some with negative scales."""
    task = task_for(name, folder, "model.dropout=0", *words)
    for key, value in task.model.state_dict().items():
        if ".norms." in key and value.is_floating_point():
            value.uniform_(0.5, 2) if key.endswith("var") else value.normal_()
    return task


def some_articles(task, count):
    """Three rows of article numbers, each with an article that has no word."""
    numbers = np.random.default_rng(0).integers(len(task.corpus), size=(3, count))
    numbers[range(3), range(3)] = np.flatnonzero(task.corpus.lengths == 0)[[0, 1, 0]]
    return numbers


@pytest.mark.parametrize("way", [*DEVICES, "compiled"])
@pytest.mark.parametrize("variant", [*VARIANTS, ["polar", "model.terms=43"]], ids=" ".join)
def test_scores_equal_the_plain_models(prepared_articles, variant, way, monkeypatch):
    monkeypatch.setattr(polar, "_WORTH_COMPILING", 0 if way == "compiled" else np.inf)
    device = "cuda" if way == "cuda" else "cpu"
    task = unsettled(prepared_articles, *variant)
    left, right, _ = some_articles(task, 70)
    expected = PlainPolar(task.model).eval().score_pairs(task.corpus, left, right)
    found = task.model.to(device).eval().score_pairs(task.corpus, left, right)
    assert expected.std() > 1e-3
    torch.testing.assert_close(found.cpu(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("way", "is_padded"),
    [
        *[("cpu", False), ("cpu", True), ("compiled", False)],
        *[pytest.param("cuda", is_padded, marks=pytest.mark.gpu) for is_padded in (False, True)],
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_loss_gradients_and_running_statistics_equal_the_plain_models(
    prepared_articles, variant, swapped, is_padded, way, monkeypatch
):
    monkeypatch.setattr(polar, "_WORTH_COMPILING_TO_TRAIN", 0 if way == "compiled" else np.inf)
    device = "cuda" if way == "cuda" else "cpu"
    task = unsettled(prepared_articles, *variant)
    model, numbers = task.model, some_articles(task, 9)
    plain = PlainPolar(model)
    expected = plain.loss(
        padded(task.corpus, numbers.ravel(), model.terms), model.config.loss == "hinge", swapped
    )
    batch = task.pair_batch(model, torch.from_numpy(numbers), torch.zeros(9), None)
    if is_padded:
        batch = batch._replace(articles=padded(task.corpus, numbers.ravel(), model.terms))
    batch = batch._replace(swapped=torch.tensor(swapped))
    found = model.to(device)(map_tensors(lambda tensor: tensor.to(device), batch)) / 9
    torch.testing.assert_close(found.cpu(), expected)

    found.backward(), expected.backward()
    gradients = plain_layout({name: weight.grad.cpu() for name, weight in model.named_parameters()})
    torch.testing.assert_close(
        gradients, {n: w.grad for n, w in plain.named_parameters()}, rtol=1e-3, atol=2e-5
    )
    for name, value in plain_layout(model.state_dict()).items():
        if "running" in name:
            torch.testing.assert_close(value.cpu(), plain.state_dict()[name])


def articles_of_any_length(terms, pairs):
    rng = np.random.default_rng(terms)
    torch.manual_seed(terms)
    lengths = np.append(rng.integers(terms, size=8), [0, terms])
    encoded = torch.randn(10, terms, 5) * torch.from_numpy(np.arange(terms) < lengths[:, None])[..., None]
    sides = rng.integers(10, size=(2, pairs))
    return encoded, sides, lengths[sides]


@pytest.mark.parametrize("terms", [8, 15, 22, 61, 96])
def test_the_compiled_cnn_equals_torchs_for_any_lengths_and_passes_a_nan_on(terms):
    pytest.importorskip("numba")
    from dist_rec.models.polar.cpu_cnn import scoring_features

    encoded, sides, lengths = articles_of_any_length(terms, 70)
    network = cnn.MatchCnn(terms, 0)
    with torch.no_grad():
        folded = [(filters, torch.randn_like(biases) / 9) for filters, biases in network.folded()]
        expected = network.features(encoded[sides[0]] @ encoded[sides[1]].mT, folded).flatten(1)
        found = scoring_features(encoded, sides, lengths, folded)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        folded[0][0][3, 0, 1, 1] = torch.nan
        assert scoring_features(encoded, sides, lengths, folded)[:, 0].isnan().all()


@pytest.mark.parametrize(("terms", "pairs", "threads"), [(8, 9, 1), (24, 2, 5), (56, 7, 3), (96, 5, 2)])
def test_the_compiled_cnn_trains_as_torchs_does_for_any_lengths(terms, pairs, threads):
    pytest.importorskip("numba")
    from dist_rec.models.polar.cpu_cnn import training_features

    torch.set_num_threads(threads)
    encoded, sides, lengths = articles_of_any_length(terms, pairs)
    network = cnn.MatchCnn(terms, 0)
    for weight in network.norms.parameters():
        weight.data.normal_()
    twin = copy.deepcopy(network).double()
    is_real = encoded != 0
    real = encoded.requires_grad_() * is_real
    matrices = real[sides[0]] @ real[sides[1]].mT

    found = training_features(network, matrices, lengths)
    expected = matrices.double().unsqueeze(1)
    for conv, norm in zip(twin.convs, twin.norms, strict=True):
        expected = F.max_pool2d(norm(conv(expected)).relu(), 2)
    expected = expected.flatten(1)
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-4)

    probe = torch.randn_like(found)
    gradients = [
        torch.autograd.grad(
            features, [encoded, *one.convs.parameters(), *one.norms.parameters()], probe, retain_graph=True
        )
        for features, one in [(found, network), (expected.float(), twin)]
    ]
    for own, right in zip(*gradients, strict=True):
        torch.testing.assert_close(own, right.float(), rtol=0, atol=1e-4 * right.abs().max().item())
    for name, value in network.named_buffers():
        if "running" in name:
            torch.testing.assert_close(value, twin.get_buffer(name).float())


def test_a_pairs_score_does_not_depend_on_its_batch_and_is_always_finite(prepared_articles):
    task = unsettled(prepared_articles, "polar")
    left, right, _ = some_articles(task, 40)
    left[5] = right[5] = right[1]  # two articles without a word
    score = task.model.eval().scorer(task.corpus).query
    together = score(left, right)
    alone = np.concatenate([score(left[n : n + 1], right[n : n + 1]) for n in range(40)])
    assert np.isfinite(together).all() and together == pytest.approx(alone, abs=1e-5)
    assert score(left[:0], right[:0]).shape == (0,)


@pytest.mark.parametrize("worth_compiling", [0, np.inf])
@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_with_no_triple_or_no_word_can_be_stepped(
    prepared_articles, count, worth_compiling, monkeypatch
):
    monkeypatch.setattr(polar, "_WORTH_COMPILING_TO_TRAIN", worth_compiling)
    task = task_for("polar", prepared_articles)
    empty = np.flatnonzero(task.corpus.lengths == 0)[:count]
    articles = torch.from_numpy(empty).expand(3, -1)
    task.model(task.pair_batch(task.model, articles, torch.zeros(count), None)).backward()
    assert all(value.isfinite().all() for value in task.model.state_dict().values())
    assert all(w.grad.isfinite().all() for w in task.model.parameters() if w.grad is not None)


def test_the_ablations_drop_one_weight_each_and_vectors_can_be_frozen(prepared_articles):
    def encoded_norms(name, *words):
        task = task_for(name, prepared_articles, *words)
        articles = polar.Articles.of(task.corpus, np.arange(20), task.model.terms)
        return (
            task.model,
            articles.words,
            task.model.encode(articles).flatten(0, 1)[articles.cells].norm(dim=1),
        )

    model, words, norms = encoded_norms("polar_glo", "model.word_lr_scale=0")
    torch.testing.assert_close(norms, torch.log(182 / model.documents[words]) ** 0.25)
    assert not norms.requires_grad
    norms = encoded_norms("polar_loc", "model.alpha=2")[2]
    assert 2 < norms.min() < norms.max() < 3
