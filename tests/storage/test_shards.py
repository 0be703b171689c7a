"""However the rows are sharded and however many ranks read them, each is read once."""

import numpy as np
import pyarrow as pa
import pytest

from dist_rec.core.errors import DistRecError
from dist_rec.storage import shards as shards_module
from dist_rec.storage.shards import Shards, Share, write_part
from dist_rec.storage.storage import Location


def write_shards(folder, sizes):
    starts = np.cumsum([0, *sizes])
    tables = [
        pa.table({"n": np.arange(start, start + size)}) for start, size in zip(starts, sizes, strict=False)
    ]
    return Shards(
        Location.of(folder),
        [write_part(Location.of(folder), f"{i}.parquet", t) for i, t in enumerate(tables)],
    )


@pytest.mark.parametrize("sizes", [[1], [1, 9], [10], [3, 2500, 1, 1024, 40]], ids=str)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_ranks_take_equal_steps_and_cover_each_row_once(tmp_path, monkeypatch, sizes, ranks):
    monkeypatch.setattr(shards_module, "_WINDOW_GROUPS", 2)
    shards = write_shards(tmp_path, sizes)
    shares = [Share(shards, ["n"], rank, ranks) for rank in range(ranks)]
    everything = list(range(sum(sizes)))
    assert [n for share in shares for table in share.in_order() for n in table["n"].to_pylist()] == everything
    for batch_size in (1, 4) if sum(sizes) < 100 else (100,):
        epochs = [share.shuffled(batch_size, np.random.default_rng(share.rank)) for share in shares]
        seen = []
        for step in zip(*epochs, strict=True):
            rows = [n for table, _ in step for n in table["n"].to_pylist()]
            assert {count for _, count in step} == {len(rows)} and 0 < len(rows) <= batch_size
            seen += rows
        assert sorted(seen) == everything
        assert seen != everything or len(seen) < 20


def test_a_rank_opens_only_its_own_shards(tmp_path):
    shards = write_shards(tmp_path, [5, 5])
    (tmp_path / "0.parquet").write_bytes(b"not parquet")
    assert sum(len(rows) for rows, _ in Share(shards, ["n"], 1, 2).shuffled(4, np.random.default_rng(0))) == 5
    with pytest.raises(DistRecError, match=r"cannot read .*0\.parquet"):
        list(Share(shards, ["n"], 0, 2).in_order())
