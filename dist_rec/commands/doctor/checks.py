"""The checks of one node. Each returns a finding, and a failed one names its fix."""

import hashlib
import platform
import uuid
from contextlib import suppress
from copy import deepcopy
from datetime import timedelta
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import dist_rec
from dist_rec.core.devices import local_device, uses_bf16
from dist_rec.core.errors import first_line
from dist_rec.core.ragged import Ragged
from dist_rec.search.backends import build_index
from dist_rec.search.faiss_index import faiss_gpus, has_faiss
from dist_rec.storage.filesystems import is_gcs
from dist_rec.storage.storage import Location

_PACKAGES = "ray", "torch", "numpy", "scipy", "pyarrow", "numba", "duckdb", "safetensors"
# These load only in the middle of a run, and a conflict between installed packages breaks them first.
_LATE_IMPORTS = "tensorboardX", "gensim", "duckdb", "numba", "ray.train.torch", "ray.tune"
_TOLERANCE = 0.03  # of the largest value: enough for bf16, and far below the error of a broken kernel
_ALL_REDUCE_SECONDS = 120
REINSTALL = "install dist_rec on this node with `pip install -c constraints.txt`, or use one image everywhere"


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "skipped", "FAILED"]
    detail: str
    fix: str = ""


def versions() -> dict[str, str]:
    """Our own code is known by its content, since two builds may bear one version."""
    code = hashlib.sha256()
    for file in sorted(Path(dist_rec.__file__).parent.rglob("*.py")):
        code.update(file.read_bytes())
    # A CPU head may have the CPU build of the same torch, which differs only after the plus sign.
    libraries = {name: metadata.version(name).partition("+")[0] for name in _PACKAGES}
    return {"dist_rec": f"build {code.hexdigest()[:8]}", "python": platform.python_version(), **libraries}


def check_versions(drivers: dict[str, str]) -> Finding:
    own = versions()
    different = [
        f"{name} {own[name]}, not {theirs}" for name, theirs in drivers.items() if own[name] != theirs
    ]
    if different:
        return Finding("versions", "FAILED", f"unlike the driver's: {'; '.join(different)}", REINSTALL)
    for name in _LATE_IMPORTS:
        try:
            import_module(name)
        except Exception as error:  # a conflict raises anything, often AttributeError
            fix = f"{REINSTALL}; `pip check` names the conflict"
            return Finding("versions", "FAILED", f"importing {name} fails: {first_line(error)}", fix)
    return Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in own.items()))


def check_torch(gpu: bool) -> Finding:
    if gpu and not torch.cuda.is_available():
        if torch.version.cuda is None:
            fix = "install a CUDA build of torch, as the README shows"
            return Finding("torch", "FAILED", f"torch {torch.__version__} is built without CUDA", fix)
        fix = (
            f"`nvidia-smi` must run on the host and in the container, and show CUDA {torch.version.cuda} or "
            "later; use a machine image with NVIDIA's driver and container toolkit"
        )
        return Finding("torch", "FAILED", "torch finds no GPU", fix)
    fix = (
        "install a build of torch that supports this processor; if others of its kind pass, replace the node"
    )
    try:
        device = local_device("cuda" if gpu else "cpu")
        name = torch.cuda.get_device_name(device) if gpu else "the CPU"
        wrong = [operation for operation, error in _torch_errors(device).items() if not error < _TOLERANCE]
    except RuntimeError as error:
        return Finding("torch", "FAILED", first_line(error), fix)
    if wrong:
        return Finding("torch", "FAILED", f"wrong answers on {name}: {', '.join(wrong)}", fix)
    return Finding("torch", "ok", f"products, an LSTM and its gradient are right on {name}")


def _torch_errors(device: torch.device) -> dict[str, float]:
    """Each operation's relative error against double precision on the CPU."""

    def error(found: torch.Tensor, expected: torch.Tensor) -> float:
        difference = found.cpu().double() - expected
        return float((difference.abs().max() / expected.abs().max()).detach())

    values = np.random.default_rng(0).normal(size=(64, 64))
    exact, moved = torch.from_numpy(values), torch.from_numpy(values).float().to(device)
    product = torch.from_numpy(values @ values)
    errors = {"a matrix product": error(moved @ moved, product)}
    if uses_bf16("auto", device):
        with torch.autocast(device.type, torch.bfloat16):
            errors["a bf16 product"] = error(moved @ moved, product)
    exact_lstm = torch.nn.LSTM(64, 16).double()
    lstm = deepcopy(exact_lstm).float().to(device)
    found, expected = lstm(moved.view(8, 8, 64))[0], exact_lstm(exact.view(8, 8, 64))[0]
    [found_gradient] = torch.autograd.grad(found.sum(), next(lstm.parameters()))
    [gradient] = torch.autograd.grad(expected.sum(), next(exact_lstm.parameters()))
    return errors | {"an LSTM": error(found, expected), "its gradient": error(found_gradient, gradient)}


def check_faiss(gpu: bool) -> Finding:
    extra = "gpu" if gpu else "cpu"
    fix = f"uninstall faiss-cpu and faiss-gpu, then install dist_rec with its `{extra}` extra"
    if not has_faiss():
        return Finding("faiss", "FAILED" if gpu else "skipped", "FAISS is not installed", fix)
    if gpu and not torch.cuda.is_available():
        return Finding("faiss", "skipped", "torch finds no GPU to try it on")
    rng = np.random.default_rng(0)
    items, queries = (rng.normal(size=(rows, 32)).astype(np.float32) for rows in (500, 20))
    try:
        if gpu and not faiss_gpus():
            return Finding("faiss", "FAILED", "FAISS finds no GPU, though torch does", fix)
        index, where = build_index(torch.from_numpy(items), "faiss", local_device("cuda" if gpu else "cpu"))
        found = index.search(queries, 10, Ragged.empty(len(queries))).items.values.reshape(len(queries), -1)
    except Exception as error:  # FAISS's bindings raise several kinds
        return Finding("faiss", "FAILED", first_line(error), fix)
    scores = queries @ items.T
    best = -np.sort(-scores)[:, :10]
    if found.shape != best.shape or not np.allclose(np.take_along_axis(scores, found, 1), best, atol=0.05):
        return Finding("faiss", "FAILED", f"{where} finds the wrong items", fix)
    return Finding("faiss", "ok", f"{where} finds the exact top 10")


def check_storage(folder: Location, drivers_file: Location | None) -> Finding:
    """Do in `folder`, which is just below the storage root, what a run does there."""
    root, own, content = folder.parent, folder / uuid.uuid4().hex, uuid.uuid4().bytes
    step = "list"
    try:
        if drivers_file and not drivers_file.exists():
            fix = "set DIST_REC_STORAGE to an s3:// or gs:// path, or to a folder that every node mounts"
            return Finding("storage", "FAILED", f"this node does not see the driver's {root}", fix)
        step = "make a folder"  # as Ray Train and Tune do, for which a store also looks up the bucket
        filesystem, path = own.resolve()
        filesystem.create_dir(path)
        step = "write"
        (own / "file").write_bytes(content)
        step = "list"
        _expect(own.children() == [own / "file"], "a file that was just written is missing")
        step = "read"
        _expect((own / "file").read_bytes() == content, "a file came back changed")
        step = "delete"
        own.delete()
        _expect(not (own / "file").exists(), "a deleted file is still there")
    except Exception as error:
        with suppress(Exception):
            own.delete()
        return storage_failure(root, step, error)
    return Finding("storage", "ok", f"wrote, listed, read and deleted under {root}")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise OSError(otherwise)


def storage_failure(root: Location, step: str, error: Exception) -> Finding:
    if root.is_local:
        fix = "make it a folder that this node's user may write to, or set DIST_REC_STORAGE to another"
    elif is_gcs(root.uri):
        fix = (
            "create the bucket, and grant this node's service account roles/storage.objectAdmin and "
            "roles/storage.legacyBucketReader on it"
        )
    else:
        fix = (
            "create the bucket, and allow this node's role s3:ListBucket, s3:GetObject, s3:PutObject and "
            "s3:DeleteObject on it"
        )
    return Finding("storage", "FAILED", f"cannot {step} under {root}: {first_line(error)}", fix)


def check_all_reduce(address: str, rank: int, size: int, gpu: bool) -> Finding:
    """One rank's part. All `size` ranks must call it at once."""
    backend = "nccl" if gpu else "gloo"
    try:
        device = local_device("cuda" if gpu else "cpu")
        dist.init_process_group(backend, address, timedelta(seconds=_ALL_REDUCE_SECONDS), size, rank)
        try:
            values = torch.full((2**20,), rank + 1.0, device=device)
            dist.all_reduce(values)
            _expect(bool((values == size * (size + 1) / 2).all()), "the sum is wrong")
            if gpu:  # the hosts count and save beside their GPUs, over gloo
                backend = "gloo"
                hosts = dist.new_group(timeout=timedelta(seconds=_ALL_REDUCE_SECONDS), backend=backend)
                dist.all_reduce(values.cpu(), group=hosts)
        finally:
            dist.destroy_process_group()
    except Exception as error:
        fix = network_fix(backend == "nccl")
        return Finding("all-reduce", "FAILED", f"{backend}: {first_line(error)}", fix)
    return Finding("all-reduce", "ok", f"{'nccl' if gpu else 'gloo'} adds up over {size} nodes")


def network_fix(gpu: bool) -> str:
    name = "NCCL" if gpu else "GLOO"
    return (
        f"allow all TCP ports between the nodes, and set {name}_SOCKET_IFNAME on each to the interface that "
        "reaches the others" + ("; NCCL_DEBUG=INFO puts the cause in Ray's worker logs" if gpu else "")
    )
