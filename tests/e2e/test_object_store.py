"""Every command with its files on a real S3 server."""

from dist_rec import load
from dist_rec.core.errors import Interrupted
from dist_rec.storage.storage import Location
from tests.helpers import SMALL_RANK, model_files, run, snapshot


def test_a_store_gives_what_a_disk_does(store, reviews_file, prepared, ranker, tmp_path, monkeypatch, capsys):
    root = store
    Location.of(reviews_file).copy_to(root / "raw" / "day=1" / "reviews.parquet")
    monkeypatch.setenv("DIST_REC_STORAGE", f"{root}/storage")
    run("prepare", f"data={root}/raw/*/*.parquet", f"out={root}/prepared", "vector_dim=8", "shard_rows=700")
    assert snapshot(root.uri + "/prepared/users") == snapshot(prepared / "users")
    for epochs in 1, 8:
        run("train", "tafa_rank", f"data={root}/prepared", f"out={root}/run", f"epochs={epochs}", *SMALL_RANK)
    assert "resuming after epoch 1" in capsys.readouterr().err
    there, here = snapshot(str(model_files(root / "run"))), snapshot(model_files(ranker))
    assert there | {"_manifest.json": 0} == here | {"_manifest.json": 0}
    assert len((root / "run" / "checkpoints").children()) == 2 and (root / "run" / "tensorboard").files()

    for name in "top.csv", "shards", "shards":
        for source, folder in (f"{root}/run", f"{root}/exports"), (ranker, tmp_path):
            run("export", f"run={source}", f"out={folder}/{name}", "k=3")
    assert snapshot(f"{root}/exports") == snapshot(tmp_path)
    assert not [file for file in root.files() if ".partial" in file.uri]
    explained = [load(str(folder)).explain("listener-0005", "jazz-01") for folder in (f"{root}/run", ranker)]
    assert explained[0] == explained[1]


def test_a_folder_that_was_half_replaced_is_finished_by_the_same_command(
    bucket, ranker, refused, monkeypatch
):
    def failing(self, target, real=Location.copy_to):
        if self.name == "_manifest.json":
            raise Interrupted("the network is down")
        real(self, target)

    out = Location.of(f"{bucket}/half/shards")
    with monkeypatch.context() as patch:
        patch.setattr(Location, "copy_to", failing)
        refused("export", f"run={ranker}", f"out={out}")
    assert [file.name for file in out.files()] == ["_unfinished.json", "part-00000.parquet"]
    run("export", f"run={ranker}", f"out={out}")
    assert [file.name for file in out.parent.files()] == ["_manifest.json", "part-00000.parquet"]


def test_mistakes_on_a_store_get_one_line(bucket, ranker, refused):
    Location.of(f"{bucket}/mine/thesis.tex").write_bytes(b"mine")
    assert "holds other files (thesis.tex)" in refused("prepare", "data=demo", f"out={bucket}/mine")
    assert "no such file or folder" in refused("prepare", f"data={bucket}/absent.csv")
    assert "cannot write s3://absent/" in refused("export", f"run={ranker}", "out=s3://absent/top.parquet")
