"""Running the checks here or on every node, and laying out what they found."""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch

from dist_rec.commands.doctor import checks
from dist_rec.commands.doctor.checks import Finding
from dist_rec.commands.hardware import on_a_cluster
from dist_rec.config import DoctorConfig
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError, first_line
from dist_rec.storage.storage import Location, resolve_output, storage_root

if TYPE_CHECKING:
    from dist_rec.distributed.probes import Probe

Findings = dict[str, list[Finding]]  # by the place that they are of


def diagnose(config: DoctorConfig) -> Findings:
    root = resolve_output(config.out) if config.out else storage_root()
    with _scratch(root) as folder:
        return _on_every_node(config, folder) if on_a_cluster() else _on_this_machine(config, folder)


@contextmanager
def _scratch(root: Location) -> Iterator[Location]:
    folder = root / f".doctor-{uuid.uuid4().hex[:8]}"
    try:
        yield folder
    finally:
        with suppress(OSError, DistRecError):  # the storage check has reported it
            folder.delete()


def _on_this_machine(config: DoctorConfig, folder: Location) -> Findings:
    has_gpu = torch.cuda.is_available() or shutil.which("nvidia-smi") is not None
    gpu = config.device == "cuda" or (config.device == "auto" and has_gpu)
    return {
        "this machine": [
            checks.check_versions(checks.versions()),
            checks.check_torch(gpu),
            checks.check_faiss(gpu),
            checks.check_storage(folder, None),
            Finding("all-reduce", "skipped", "it needs a cluster: submit this command as a job"),
        ]
    }


def _on_every_node(config: DoctorConfig, folder: Location) -> Findings:
    from dist_rec.distributed.cluster import connected
    from dist_rec.distributed.probes import probing

    cluster: list[Finding] = []
    drivers_file: Location | None = folder / "driver"
    try:
        (folder / "driver").write_bytes(b"")
    except (OSError, DistRecError) as error:
        cluster.append(checks.storage_failure(folder.parent, "write", error))
        drivers_file = None
    versions = checks.versions()
    node_checks: dict[str, Callable[[bool], Finding]] = {
        "versions": lambda gpu: checks.check_versions(versions),
        "torch": checks.check_torch,
        "faiss": checks.check_faiss,
        "storage": lambda gpu: checks.check_storage(folder, drivers_file),
    }
    with connected(), probing(config.device != "cpu", config.wait_minutes) as (probes, missing):
        if missing:
            fix = "mend the cause that is given, or raise wait_minutes= if the nodes are only slow or busy"
            cluster.append(Finding("nodes", "FAILED", missing, fix))
        elif config.device == "cuda" and not any(probe.has_gpu for probe in probes):
            fix = "add a GPU node. If there is one, `nvidia-smi` must work on it before Ray starts"
            cluster.append(Finding("nodes", "FAILED", "device=cuda, but Ray knows of no GPU", fix))
        found: list[list[Finding]] = [[] for _ in probes]
        for name, check in node_checks.items():
            say(f"checking {name} on each node")
            results = _run(
                name, probes, [partial(check, probe.has_gpu) for probe in probes], checks.REINSTALL
            )
            for findings, result in zip(found, results, strict=True):
                findings.append(result)
        # A node whose torch is broken would only make the others wait, and then blame the network.
        working = [
            probe
            for probe, findings in zip(probes, found, strict=True)
            if any(one[:2] == ("torch", "ok") for one in findings)
        ]
        cluster.append(_all_reduce(working))
    alike: dict[tuple[str, tuple[Finding, ...]], list[str]] = defaultdict(list)
    for probe, findings in zip(probes, found, strict=True):
        alike[probe.size, tuple(findings)].append(probe.address)
    nodes = {_heading(size, addresses): list(findings) for (size, findings), addresses in alike.items()}
    return nodes | {"the cluster": cluster}


def _heading(size: str, addresses: list[str]) -> str:
    return f"{'node' if len(addresses) == 1 else 'nodes'} {', '.join(addresses)} ({size})"


def _run(name: str, probes: list["Probe"], calls: list[Callable[[], Finding]], fix: str) -> list[Finding]:
    """`fix` is for a check that crashes, hangs or cannot even be loaded."""
    from dist_rec.distributed.probes import call_each

    return [
        Finding(name, "FAILED", first_line(result), fix) if isinstance(result, Exception) else result
        for result in call_each(probes, calls)
    ]


def _all_reduce(probes: list["Probe"]) -> Finding:
    """Between the GPUs if two nodes have one, and else between the CPUs."""
    with_gpus = [probe for probe in probes if probe.has_gpu]
    gpu = len(with_gpus) >= 2
    if len(ranks := with_gpus if gpu else probes) < 2:
        return Finding("all-reduce", "skipped", "it needs two working nodes")
    say(f"checking an all-reduce between {len(ranks)} nodes")
    address = ranks[0].rendezvous()
    calls: list[Callable[[], Finding]] = [
        partial(checks.check_all_reduce, address, rank, len(ranks), gpu) for rank in range(len(ranks))
    ]
    results = _run("all-reduce", ranks, calls, checks.network_fix(gpu))
    return next((result for result in results if result.status == "FAILED"), results[0])


def described(findings: Findings) -> str:
    lines = []
    for place, found in findings.items():
        lines.append(place)
        for one in found:
            lines.append(f"  {one.status:<8}{one.check:<12}{one.detail}")
            if one.fix:
                lines.append(f"  {'':<8}{'fix:':<12}{one.fix}")
    return "\n".join(lines)
