"""A saved model is mapped and not copied, and an update writes only what it changed."""

import os
import shutil
import sys
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from dist_rec import load
from dist_rec.api import values
from dist_rec.config import ServeConfig
from dist_rec.models.bundle import Bundle
from dist_rec.models.stored_items import StoredItems, item_arrays
from dist_rec.server.live import LiveModel
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, copy_version, publish
from dist_rec.training.saving import save_bundle
from dist_rec.training.vector_task import BIAS_TOLERANCE
from tests import taproom
from tests.helpers import SMALL_NEXT, run, task_for, write_csv

USER = "listener-0007"


def test_tables_of_every_kind_come_back_from_their_arrays():
    columns = {
        "item_id": ["x", "a", "b", "é"],
        "text": pa.array(["gone", None, "", "naïve"], pa.large_string()),
        "list": [["gone"], ["p", None], None, []],
        "flag": [False, True, None, False],
        "number": [0, 1.5, None, 3],
        "day": [None, date(2020, 1, 2), None, None],
        "time": [None, None, datetime(2020, 1, 2, 3), None],
        "blank": pa.nulls(4, pa.string()),
    }
    table = pa.table(columns)
    table = table.cast(pa.schema([field.with_metadata({"kind": field.name}) for field in table.schema]))
    catalogue = pa.concat_tables([table[1:2], table[2:]])
    items = pa.table({"item_id": ["a", "b"], "count": [4, 5]})
    arrays = item_arrays(items, catalogue)
    assert not any(b"gone" in array.tobytes() for array in arrays.values())
    assert StoredItems(arrays).table("catalogue").equals(catalogue, check_metadata=True)
    assert StoredItems(arrays).table("items").equals(items)


@pytest.fixture(scope="module")
def wide(prepared, tmp_path_factory):
    """A model whose vectors and weights are large enough to be mapped."""
    folder = tmp_path_factory.mktemp("wide")
    save_bundle(task_for("autorec", prepared, "model.dim=12000"), Location.of(folder))
    return folder


def file_behind(array):
    address = array.ctypes.data + array.nbytes // 2
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < stop:
            return "".join(line.split()[5:6])
    return ""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_loaded_model_is_mapped_and_outlives_its_folder(wide, tmp_path):
    folder = shutil.copytree(wide, tmp_path / "model")
    model = load(folder, device="cpu")
    shutil.rmtree(folder)
    assert model.recommend(USER).to_list() == load(wide, device="cpu").recommend(USER).to_list()
    assert "/items/vectors-" in file_behind(model._saved.vectors)
    assert "/weights/first-" in file_behind(model._on_cpu.first.numpy())


def test_changing_one_model_changes_no_other(wide):
    bundle = Bundle.open(Location.of(wide))
    for weight in bundle.model().parameters():
        weight.fill_(7)
    assert not any((weight == 7).any() for weight in bundle.model().parameters())


def test_the_server_does_not_switch_to_a_version_that_decayed_without_a_trace(wide, tmp_path, capsys):
    folder = shutil.copytree(wide, tmp_path / "model")
    live = LiveModel(ServeConfig(run=str(folder), device="cpu"), lambda is_taken: None)
    bundle = Bundle.open(Location.of(folder))
    copy_version(bundle.version, draft := bundle.folder / "versions" / Base.of(bundle.folder).name)
    publish(bundle.folder, draft, bundle.manifest)
    [file] = Path(draft.uri).glob("weights/first-*.rows")
    before = file.stat()
    assert before.st_nlink == 2
    with file.open("r+b") as content:
        content.seek(10**6)
        content.write(b"rot!")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    live.refresh()
    assert live.refused == draft.name and "does not match its checksum" in capsys.readouterr().err


def inodes(bundle, *folders):
    files = (file for name in folders for file in (Path(bundle.version.folder.uri) / name).iterdir())
    return {file.stat().st_ino: file.stat().st_size for file in files}


def test_an_update_shares_what_it_leaves_alone_and_an_erasure_shares_nothing(tmp_path, monkeypatch):
    log = sorted(taproom.log(150), key=lambda row: row["timestamp"])
    entries = taproom.catalogue()
    entries += [entries[number % 50] | {"item_id": f"shelved-{number}"} for number in range(8_000)]
    files = (
        f"data={write_csv(tmp_path / 'old.csv', log[:-5])}",
        f"items={write_csv(tmp_path / 'i.csv', entries)}",
    )
    settings = "model.negatives=60", "model.rerank=false", "epochs=1", "refit=true"
    run("train", "tafa_next", *SMALL_NEXT, *files, *settings, f"out={tmp_path}/run")
    first = Bundle.open(Location.of(tmp_path / "run"))
    new = [*log[-5:], log[-1] | {"item_id": "Unheard-of"}]
    run("update", f"run={tmp_path}/run", f"data={write_csv(tmp_path / 'new.csv', new)}", "force=true")
    second = Bundle.open(first.folder)
    before, after = (inodes(bundle, "items", "weights") for bundle in (first, second))
    assert sum(after[inode] for inode in after.keys() - before.keys()) < sum(before.values()) / 3
    difference = np.abs(second.vectors("items") - second.model().item_matrix().numpy())
    assert difference.max() <= BIAS_TOLERANCE
    assert difference[:, second.vector_layout.taste_columns].max() < 1e-5

    user = log[-1]["user_id"]
    calls = lambda model: (  # noqa: E731
        model.recommend(user, deny=["SHELVED-7"], show="style").to_list(),
        model.rank(user, ["unheard-of", "shelved-7999", "nothing"]).to_list(),
        model.similar_items("Unheard-of").to_list(),
    )
    by_dict = calls(load(first.folder.uri))
    monkeypatch.setattr(values, "FEW_IDS", 0)
    assert calls(load(first.folder.uri)) == by_dict

    erased = write_csv(tmp_path / "erased.csv", [{"user_id": user}])
    shutil.copytree(second.version.folder.uri, tmp_path / "kept", copy_function=os.link)  # no inode is reused
    run("update", f"run={tmp_path}/run", f"remove_users={erased}")
    assert not after.keys() & inodes(Bundle.open(first.folder), "items", "weights").keys()
