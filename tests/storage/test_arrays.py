"""Stored arrays equal the plain arrays that they were written from, however they are divided and patched."""

import gc
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dist_rec.core.errors import DistRecError
from dist_rec.parallel.array_writing import Computed, write_arrays
from dist_rec.parallel.world import World
from dist_rec.storage import host_files
from dist_rec.storage.array_changes import Changes
from dist_rec.storage.arrays import INDEX, StoredArrays, as_tensor
from dist_rec.storage.storage import Location
from tests.helpers import leave_process_group

ALONE = World(torch.device("cpu"))


@pytest.fixture(autouse=True)
def host_folder(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp" / f"dist_rec-arrays-{os.getuid()}"


def table(rows=50_000, width=27, seed=0):
    """By default it is large enough to be mapped, and its rows do not fit the pages."""
    return np.random.default_rng(seed).random((rows, width), np.float32)


def new_bytes(stored, earlier):
    sizes = stored.folder.sizes()
    return sum(sizes[name] for name in {*stored.files} - {*earlier.files})


def test_every_type_and_shape_comes_back(tmp_path):
    types = "bool", "uint8", "int16", "uint32", "uint64", "int64", "float16", "float64"
    arrays = {
        f"{kind}.{rows}": (np.arange(rows) % 99).astype(kind) for kind in types for rows in (0, 3, 140_000)
    }
    arrays |= {"scalar": np.array(2.5), "no columns": np.zeros((4, 0)), "a/b": table()[:, ::2]}
    halves = {f"half.{rows}": torch.from_numpy(table(rows)).bfloat16() for rows in (2, 90_000)}
    written = write_arrays(Location.of(tmp_path / "a"), ALONE, arrays | halves)
    for stored in written, StoredArrays.open(written.folder), pickle.loads(pickle.dumps(written)):
        assert stored.keys() == arrays.keys() | halves.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(stored[name], array, strict=True)
            assert stored[name].flags.c_contiguous and stored[name].flags.writeable
        assert all(torch.equal(as_tensor(stored[name]), half) for name, half in halves.items())
    np.testing.assert_array_equal(written.read("a/b", slice(4_000, 33_333)), arrays["a/b"][4_000:33_333])


def test_a_long_series_of_changes_equals_a_plain_array_and_writes_little(tmp_path):
    rng = np.random.default_rng(0)
    plain = table()
    stored = write_arrays(Location.of(tmp_path / "0"), ALONE, {"t": plain, "k": table(seed=1), "gone": plain})
    costs = []
    for turn in range(1, 41):
        count = 15_000 if turn in (30, 31, 32) else 200
        rows = np.append(rng.choice(len(plain), count, replace=False), len(plain) + np.arange(turn % 3 * 40))
        values = table(len(rows), seed=turn)
        plain = np.concatenate([plain, values[count:]])
        plain[rows] = values
        given = {"changes": {"t": Changes(rows, values)}} if turn % 2 else {"own": {"t": plain}}
        earlier = stored
        stored = write_arrays(Location.of(tmp_path / str(turn)), ALONE, **given, earlier=earlier, kept=["k"])
        costs.append(new_bytes(stored, earlier))
        earlier.folder.delete()
        np.testing.assert_array_equal(stored["t"], plain)
        assert len(stored.files) < 16
    np.testing.assert_array_equal(stored["k"], table(seed=1))
    assert list(stored) == ["k", "t"]
    assert np.median(costs) < plain.nbytes / 80 and max(costs) >= table().nbytes  # it was compacted


def test_small_differences_are_tolerated_and_do_not_add_up(tmp_path):
    plain = table()
    plain[5, 0] = np.nan
    stored = first = write_arrays(Location.of(tmp_path / "0"), ALONE, {"t": plain})
    tolerances = {"t": np.append(np.zeros(26), 0.01)}
    for turn in 1, 2, 3:
        plain[10:20, -1] += 0.004
        earlier = stored
        folder = Location.of(tmp_path / str(turn))
        stored = write_arrays(folder, ALONE, {"t": plain}, earlier=earlier, tolerances=tolerances)
        assert (stored.files == first.files) == (turn < 3)
    np.testing.assert_array_equal(stored["t"], plain)


def test_a_held_array_outlives_its_files_and_a_write_to_it_reaches_none(tmp_path):
    stored = write_arrays(Location.of(tmp_path / "a"), ALONE, {"t": table(), "s": np.ones(2)}).hold()
    stored.share_to(shared := Location.of(tmp_path / "b"))
    assert all(os.stat((shared / name).uri).st_nlink == 2 for name in stored.files)
    StoredArrays.open(shared)["t"][:] = 0
    np.testing.assert_array_equal(StoredArrays.open(shared)["t"], table())
    shared.delete()
    stored.folder.delete()
    np.testing.assert_array_equal(stored["t"], table())


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "a bit": lambda path: flip(path, path.stat().st_size // 2),
    "its end": lambda path: flip(path, -2),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named(damage, tmp_path):
    arrays = {"mapped": table(), "read": table(5_000), "small": np.arange(500)}
    earlier = write_arrays(Location.of(tmp_path / "a"), ALONE, arrays)
    arrays["mapped"][:100] = 0
    stored = write_arrays(Location.of(tmp_path / "b"), ALONE, arrays, earlier=earlier)
    assert len(stored.files) == 5
    for name in stored.files:
        shutil.copytree(stored.folder.uri, copy := tmp_path / f"copy-{name}")
        StoredArrays.open(Location.of(copy)).hold()
        DAMAGES[damage](copy / name)
        if (copy / name).exists():
            os.utime(copy / name, (1, 1))  # the clock of a file system may not have ticked
        with pytest.raises(DistRecError, match=f"{name}/{name}"):
            StoredArrays.open(Location.of(copy)).hold()


def test_verify_finds_damage_that_left_no_trace(tmp_path):
    stored = write_arrays(Location.of(tmp_path / "a"), ALONE, {"t": table()})
    stored.verify()
    path = tmp_path / "a" / stored.entries["t"].parts[0].file
    before = path.stat()
    flip(path, 10**6)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DistRecError, match="does not match its checksum"):
        stored.verify()


def test_a_host_has_one_copy_of_a_stores_file_and_only_while_it_is_mapped(bucket, host_folder):
    root = Location.of(f"{bucket}/arrays")
    plain = table()
    first = write_arrays(root / "1", ALONE, {"t": plain}).hold()
    [copy] = host_folder.glob("*.rows")
    plain[7] = 0
    second = write_arrays(root / "2", ALONE, {"t": plain}, earlier=first)
    (root / "1").delete()
    np.testing.assert_array_equal(StoredArrays.open(root / "2").read("t"), plain)
    (second.folder / second.entries["t"].parts[0].file).delete()  # it is not fetched again
    np.testing.assert_array_equal(second["t"], plain)
    del first
    gc.collect()
    assert list(host_folder.glob("*.rows")) == [copy]
    del second
    gc.collect()
    assert not list(host_folder.glob("*.rows"))
    root.delete()


def test_a_worker_leaves_no_copy_and_keeps_its_arrays(bucket, host_folder):
    with host_files.leaving_no_copies():
        stored = write_arrays(Location.of(f"{bucket}/worker"), ALONE, {"t": table()}).hold()
        assert len(list(host_folder.glob("*.rows"))) == 1
        (host_folder / "of-a-killed-process.rows").touch()
    assert not list(host_folder.glob("*.rows"))
    np.testing.assert_array_equal(stored["t"], table())
    stored.folder.delete()


def write_on_ranks(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=3)
    tempfile.tempdir = f"{folder}/tmp"
    world = World.current(torch.device("cpu"))
    root = Location.of(folder)
    plain = table(100_000)
    lengths = np.arange(40_000, dtype=np.int32) % 7

    def write(name, bounds, **options):
        own = plain[bounds[rank] : bounds[rank + 1]]
        blocks = [{"streamed": own[start : start + 9_000]} for start in range(0, len(own), 9_000)]
        if rank:
            blocks.append({"offsets": np.array_split(lengths, 2)[rank - 1], "tiny": np.array([rank])})
        computed = {"computed": Computed(len(own), lambda rows: torch.from_numpy(own[rows]))}
        whole = {"whole": plain + rank}
        stored = write_arrays(root / name, world, whole, computed, blocks, offsets=["offsets"], **options)
        for array in "streamed", "computed", "whole":
            np.testing.assert_array_equal(stored[array], plain)
        np.testing.assert_array_equal(stored["offsets"], np.append(0, lengths.cumsum()))
        assert stored["tiny"].tolist() == [1, 2]
        return stored

    first = write("first", [0, 50_001, 50_001, 100_000])
    plain = np.concatenate([plain, table(50, seed=1)])
    plain[::1000] += 1
    second = write("second", [0, 17, 70_000, 100_050], earlier=first)
    assert new_bytes(second, first) < 60_000
    plain[:80_000] += 1  # too many on one rank alone
    third = write("third", [0, 80_000, 90_000, 100_050], earlier=second)
    for count in 10, 30_000:
        rows = np.arange(count) * 3 + rank
        changes = {"whole": Changes(rows, -plain[rows])}
        changed = write_arrays(root / f"changed-{count}", world, earlier=third, changes=changes)
        np.testing.assert_array_equal(changed["whole"], np.vstack([-plain[: 3 * count], plain[3 * count :]]))
        assert len(changed.entries["whole"].parts) == (1 if count == 10 else 3)
    leave_process_group()


def test_ranks_write_their_own_rows(tmp_path):
    torch.multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(write_on_ranks, (str(tmp_path),), 3, start_method="forkserver")
    assert (tmp_path / "first" / INDEX).exists()
