"""What Ray's autoscaler is doing about missing nodes, and why it fails."""

import re
import time
from collections import Counter
from pathlib import Path

import ray
from ray.autoscaler.v2.schema import ClusterStatus
from ray.autoscaler.v2.sdk import get_cluster_status

_LOGGED_FAILURE = re.compile(
    r"(Failed to launch \d+ node(?:s|\(s\)) of type \S+[:.] .+|failed to install ray with errors: .+)"
)
_MOST_CHARACTERS = 400
_FIXES = {
    r"quota|LimitExceeded|CountExceeded": "Ask the cloud for a higher quota, or choose a smaller node type",
    r"Unauthorized|AccessDenied|PassRole|permission|Forbidden": (
        "Give the head's role the permission that is named; docs/clouds.md lists them"
    ),
    r"Insufficient\w*Capacity|RESOURCE_POOL_EXHAUSTED|stockout": "Try another zone or node type",
    r"failed to install ray": "Check that the nodes can pull the image, and that they have Docker",
}


class Autoscaler:
    """Reports what happens from the moment that it is made, so an old failure is never given as a reason."""

    def __init__(self) -> None:
        self.since = time.time()
        self.log = Path(ray._private.worker._global_node.get_logs_dir_path()) / "monitor.log"
        self.offset = self.log.stat().st_size if self.log.exists() else 0
        self.last_failure: str | None = None

    def new_failure(self) -> str | None:
        """A failure since the last call of this method. Earlier ones are forgotten."""
        self.last_failure = None
        found = self.failure()
        self.since = time.time()
        return found

    def failure(self) -> str | None:
        """The latest failure to start a node, with its fix.

        The autoscaler's status says that a launch failed but drops the cloud's own error, which is only
        in its log. A job's driver runs on the head, where that log is.
        """
        if self.log.exists():
            with self.log.open("rb") as log:
                log.seek(self.offset)
                self.last_failure = logged_failure(log.read().decode(errors="replace")) or self.last_failure
                self.offset = log.tell()
        found = self.last_failure or reported_failure(self._status(), self.since)
        return with_fix(found) if found else None

    def starting(self) -> str | None:
        return starting_nodes(self._status())

    def _status(self) -> ClusterStatus:
        try:
            return get_cluster_status(ray.get_runtime_context().gcs_address)
        except ray.exceptions.RayError:  # the work itself may still get its nodes
            return ClusterStatus()


def logged_failure(log: str) -> str | None:
    failures = _LOGGED_FAILURE.findall(log)
    return failures[-1] if failures else None


def reported_failure(status: ClusterStatus, since: float) -> str | None:
    recent = [launch for launch in status.failed_launches if (launch.failed_ts_s or 0) >= since]
    return max(recent, key=lambda launch: launch.failed_ts_s or 0).details if recent else None


def starting_nodes(status: ClusterStatus) -> str | None:
    counts = Counter(node.ray_node_type_name for node in status.pending_nodes)
    for launch in status.pending_launches:
        counts[launch.ray_node_type_name] += launch.count
    return ", ".join(f"{count} of type {kind}" for kind, count in counts.items()) or None


def with_fix(failure: str) -> str:
    fixes = (fix for pattern, fix in _FIXES.items() if re.search(pattern, failure, re.IGNORECASE))
    fix = next(fixes, "See `ray monitor`, or under KubeRay `kubectl describe pod`")
    return f"{failure[:_MOST_CHARACTERS].rstrip('. :')}. {fix}"
