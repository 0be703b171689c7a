"""What an update of `tafa_next` takes over, what it adds to, and that several ranks do as one does."""

import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from scipy.sparse import csr_array

from dist_rec import load
from dist_rec.commands.update.held_data import data_of
from dist_rec.commands.update.training import trained_on
from dist_rec.config import UpdateConfig
from dist_rec.models.bundle import Bundle
from dist_rec.models.tafa_next.neighbours import fit_neighbours, fold_in
from dist_rec.nn.spectrum import SparseRows
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.storage.storage import Location
from dist_rec.storage.tensors import read_tensors, write_tensors
from tests import taproom
from tests.helpers import SMALL_NEXT, Quiet, leave_process_group, run, write_csv

CPU = torch.device("cpu")
LOG = [
    row | {"text": f"a fine {row['item_id'].split('-')[0]} on day {row['timestamp'] // 86_400 % 7}"}
    for row in sorted(taproom.log(400), key=lambda row: row["timestamp"])
]
OLD = LOG[:-900]
NEW = [*LOG[-900:-890], LOG[-890] | {"item_id": "unheard-of"}, LOG[-889] | {"user_id": "newcomer"}]


def sparse(cells):
    return SparseRows.of(csr_array(cells.astype(np.float32)), CPU)


def test_an_item_is_folded_in_where_its_twin_lies_whatever_the_steps():
    cells = np.random.default_rng(0).random((3000, 200)) < 0.2
    cells[:, -1] = False
    neighbours = fit_neighbours(sparse(cells), 200, Partition(200))
    measured = neighbours.inputs[:-1].clone()
    for users in np.array_split(np.arange(3000), 4):
        before = cells.copy()
        cells[users, -1] = cells[users, 7]
        totals = (torch.from_numpy(one.sum(0)).float() for one in (before, cells))
        fold_in(neighbours, sparse(before[users]), sparse(cells[users]), *totals, Partition(200))
    assert torch.equal(neighbours.inputs[:-1], measured)
    vectors = neighbours.inputs * neighbours.filter * neighbours.scales
    assert vectors[-1].numpy() == pytest.approx(vectors[7].numpy(), abs=0.02)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A RUN with sparse item tables, and its version from before an update of a few rows."""
    folder = tmp_path_factory.mktemp("warm")
    files = (
        f"data={write_csv(folder / 'old.csv', OLD)}",
        f"items={write_csv(folder / 'i.csv', taproom.catalogue())}",
    )
    run(
        "train",
        "tafa_next",
        *SMALL_NEXT,
        *files,
        "model.negatives=60",
        "epochs=1",
        "refit=true",
        f"out={folder}/run",
    )
    shutil.copytree(folder / "run", folder / "before")
    run("update", f"run={folder}/run", f"data={write_csv(folder / 'new.csv', NEW)}")
    return folder


def bundles(folder):
    return (Bundle.open(Location.of(folder / name)) for name in ("before", "run"))


def test_an_update_changes_only_the_items_of_the_users_that_it_trains_on(folder):
    before, after = bundles(folder)
    assert after.manifest["rows_since_count"] == len(NEW)
    earlier = before.vectors("items")
    vectors = after.vectors("items")
    columns = after.vector_layout.columns
    changed = {
        part: (vectors[: len(earlier), columns(part)] != earlier[:, columns(part)]).any(1)
        for part in ("learned", "sequence", "neighbours", "text")
    }
    named = np.isin(before.catalogue.ids.to_pylist(), [row["item_id"] for row in NEW])
    assert changed["text"].any() and not (changed["text"] | changed["neighbours"])[~named].any()
    assert named.sum() < changed["learned"].sum() < len(earlier) / 2
    assert changed["sequence"].sum() < len(earlier) / 2
    new_item = after.catalogue.ids.to_pylist().index("unheard-of")
    assert all(vectors[new_item, columns(part)].any() for part in changed)
    assert len(load(folder / "run").recommend("newcomer", 5).to_list()) == 5


def test_all_rows_are_counted_again_once_they_have_grown_by_a_quarter(folder, tmp_path, capsys):
    own = shutil.copytree(folder / "run", tmp_path / "run")
    run(
        "update",
        f"run={own}",
        f"data={write_csv(tmp_path / 'more.csv', LOG[-888:])}",
        "epochs=0",
        "force=true",
    )
    assert "counting all rows again" in capsys.readouterr().err
    assert Bundle.open(Location.of(own)).manifest["rows_since_count"] == 0


def started(folder, world):
    """This rank's tensors as an update starts from them."""
    before, after = bundles(folder)
    scratch = Location.of(folder / f"scratch of {world.size}")
    config = UpdateConfig(epochs=0)
    task = trained_on(before, data_of(after), data_of(before), config, scratch, world, Quiet())
    kept = ("item_totals", "has_rows", "neighbour_is_measured")
    return task.model.item_tables() | {name: task.model.statistics[name] for name in kept}


def three_ranks_main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder / 'rendezvous'}", rank=rank, world_size=3)
    write_tensors(Location.of(folder / f"started.{rank}"), started(folder, World.current(CPU)))
    leave_process_group()


def test_three_ranks_start_an_update_as_one_does(folder):
    torch.multiprocessing.spawn(three_ranks_main, (folder,), nprocs=3)
    parts = [read_tensors(Location.of(folder / f"started.{rank}")) for rank in range(3)]
    for name, whole in started(folder, World(CPU)).items():
        own = [part[name] for part in parts]
        joined = own[2] if len(own[2]) == len(whole) else torch.cat(own)
        assert joined.float().numpy() == pytest.approx(whole.detach().float().numpy(), rel=0.01, abs=1e-4), (
            name
        )
