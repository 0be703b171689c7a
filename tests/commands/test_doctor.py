"""`doctor` on one machine, whole and with each kind of fault. test_cluster.py runs it on several nodes."""

import sys

import pytest
import torch

from dist_rec.commands.doctor import checks
from dist_rec.search.faiss_index import FaissIndex, faiss_gpus
from dist_rec.storage.storage import Location
from tests.helpers import run


def statuses(output):
    return {line.split()[1]: line.split()[0] for line in output.splitlines() if line[:3].count(" ") == 2}


def test_a_sound_machine_passes_and_keeps_no_file(store, capsys):
    pytest.importorskip("faiss")
    run("doctor", f"out={store}", "device=cpu")
    assert statuses(capsys.readouterr().out) == {
        **dict.fromkeys(["versions", "torch", "faiss", "storage"], "ok"),
        "all-reduce": "skipped",
    }
    assert not store.children()


def test_a_failure_names_its_fix_and_fails_the_command(tmp_path, refused, capsys, monkeypatch):
    (tmp_path / "file").write_text("in the way")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "failed: torch, storage;" in refused("doctor", f"out={tmp_path / 'file'}", "device=cuda")
    for cuda, fix in (None, "install a CUDA build"), ("12.8", "`nvidia-smi` must run"):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert checks.check_torch(gpu=True).fix.startswith(fix)


def test_another_version_and_a_broken_import_are_named(monkeypatch):
    finding = checks.check_versions(checks.versions() | {"torch": "1.0"})
    assert finding.status == "FAILED" and finding.detail.endswith(", not 1.0")
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    finding = checks.check_versions(checks.versions())
    assert "importing tensorboardX fails" in finding.detail and "pip check" in finding.fix


def test_wrong_answers_are_found(monkeypatch):
    pytest.importorskip("faiss")

    def backwards(self, queries, *args, real=FaissIndex.search, **keys):
        return real(self, -queries, *args, **keys)

    monkeypatch.setattr(FaissIndex, "search", backwards)
    assert "wrong items" in checks.check_faiss(gpu=False).detail
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: torch.mm(left, right) * torch.nan)
    assert checks.check_torch(gpu=False).detail == "wrong answers on the CPU: a matrix product"


def test_storage_faults_name_the_step_and_the_fix(bucket, tmp_path, monkeypatch):
    folder = Location.of(tmp_path / "scratch")
    assert "every node mounts" in checks.check_storage(folder, folder / "driver").fix
    assert "create the bucket" in checks.check_storage(Location.of("s3://absent/root/scratch"), None).fix
    monkeypatch.setattr(Location, "delete", lambda self: None)
    finding = checks.check_storage(Location.of(f"{bucket}/doctor/scratch"), None)
    assert finding.detail.startswith("cannot delete") and "s3:DeleteObject" in finding.fix


def test_two_nodes_of_each_type_are_started_unless_they_are_up():
    pytest.importorskip("ray")
    from dist_rec.distributed.cluster import Nodes
    from dist_rec.distributed.probes import nodes_to_start

    head, cpu, gpu = Nodes(8, 0, 1, True), Nodes(64, 0, 1, True), Nodes(48, 4, 8, True)
    assert nodes_to_start([head, cpu, gpu], [Nodes(8, 0)], use_gpus=True) == [cpu, gpu, gpu]
    assert nodes_to_start([head, gpu], [Nodes(8, 0), Nodes(48, 4)], use_gpus=True) == [gpu]
    assert nodes_to_start([head, gpu], [Nodes(8, 0)], use_gpus=False) == []


@pytest.mark.gpu
def test_the_gpu_checks(tmp_path):
    finding = checks.check_torch(gpu=True)
    assert finding.status == "ok" and torch.cuda.get_device_name() in finding.detail
    finding = checks.check_all_reduce(f"file://{tmp_path / 'rendezvous'}", 0, 1, gpu=True)
    assert finding.status == "ok" and "nccl" in finding.detail
    finding = checks.check_faiss(gpu=True)
    if faiss_gpus():
        assert finding.status == "ok" and "GPU" in finding.detail
    else:
        assert finding.status == "FAILED" and "`gpu` extra" in finding.fix
