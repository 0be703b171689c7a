"""The kernels that encode a saved `tafa_next`'s users equal the network, whatever the batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dist_rec.core.errors import Diverged
from dist_rec.data.interactions.histories import Histories
from dist_rec.models.tafa_next import model as tafa_next
from tests import event_logs
from tests.helpers import SMALL_NEXT, prepared_users, run, task_for


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    data = event_logs.write(folder / "orders.parquet", event_logs.orders(users=40))
    items = event_logs.write(folder / "items.parquet", event_logs.catalogue())
    run("prepare", f"data={data}", f"items={items}", "vectors=none", f"out={folder}/prepared")
    return folder / "prepared"


def shaken(name, data, *words):
    """A model none of whose weights is 0, and its users, of whom the first has no row."""
    torch.manual_seed(0)
    model = task_for(name, data, *SMALL_NEXT, "model.dim=18", "model.window=3", *words).model
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.statistics["has_rows"][::5] = False
    users = model.rows_read(Histories.from_table(prepared_users(data)), "valid")
    return model.eval(), users.where(users.items.owners > 0)


@pytest.mark.parametrize(
    "name, data, words",
    [
        ("tafa_next", "catalogued", []),
        ("tafa_next", "catalogued", ["model.negatives=20"]),  # it keeps some tables in bfloat16
        ("tafa_next", "catalogued", ["model.tied=false", "model.item_text=false", "model.trend=false"]),
        ("tafa_next", "orders", []),
        ("tafa_next", "orders", ["model.baskets=false", "model.catalogue=false", "model.ratings=false"]),
        ("tafa_next", "orders", ["model.times=false", "model.neighbour_dim=0"]),
        ("tafa_rank", "prepared", []),
        ("tafa_rank", "prepared", ["model.user_text=false"]),
    ],
)
def test_the_kernels_equal_the_network(request, monkeypatch, name, data, words):
    model, users = shaken(name, request.getfixturevalue(data), *words)
    expected = pytest.approx(model.user_vectors(users), rel=1e-4, abs=2e-5)
    encode = model.history_encoder()
    assert encode(users, None) == expected

    sums = model.text_sums(users) if model.reads_text else None
    silent = replace(users, tokens=None, sentences=None)
    together = encode(silent, sums)
    assert together == expected
    for user in np.arange(len(users))[:, None]:
        assert np.array_equal(encode(silent.take(user), None if sums is None else sums[user]), together[user])

    monkeypatch.setattr(tafa_next, "HAS_NUMBA", False)
    assert model.history_encoder()(silent, sums) == expected


def test_threads_change_no_bit_and_bad_input_is_refused(orders, monkeypatch):
    model, users = shaken("tafa_next", orders)
    encode = model.history_encoder()
    many = np.arange(300) % len(users)
    alone = encode(users, None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert np.array_equal(encode(users.take(many), None), alone[many])
    with pytest.raises(IndexError):
        encode(replace(users, items=users.items.with_values(users.items.values + model.sizes.items)), None)
    model.free.weight.data[:] = np.nan
    with pytest.raises(Diverged):
        encode(users, None)
