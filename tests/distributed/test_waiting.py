"""What a wait for nodes says, when it ends, and that it costs a search no time. No Ray is started."""

import pytest

pytest.importorskip("ray")

from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest, NodeInfo

from dist_rec.core.errors import NoWorkers
from dist_rec.distributed import autoscaler, stopwatch, waiting


@pytest.fixture
def at(monkeypatch):
    """Set the time, in seconds."""

    def set_time(seconds):
        for module in waiting, stopwatch:
            monkeypatch.setattr(module, "monotonic", lambda: seconds)

    return set_time


def test_a_wait_speaks_early_then_each_minute_and_says_when_it_is_over(at):
    said = []
    at(0)
    wait = waiting.Wait("8 workers", lambda: "no quota", None, said.append, new_failure=lambda: "no capacity")
    for second in range(0, 400, waiting.POLL_SECONDS):
        at(second)
        wait.update(waiting=second < 140)
    assert said == [
        "waiting 16 s for 8 workers: no quota",
        "waiting 1 min 16 s for 8 workers: no quota",
        "waiting 2 min 16 s for 8 workers: no quota",
        "the wait for workers ended after 2 min 20 s",
        "the work goes on, but the autoscaler cannot add nodes: no capacity",
    ]


def test_short_waits_are_silent_and_do_not_add_up_to_the_limit(at):
    said = []
    wait = waiting.Wait("a worker", lambda: "no quota", 0.2, said.append)
    for second in range(100):
        at(second)
        wait.update(waiting=second % 10 > 0)
    at(103)
    with pytest.raises(NoWorkers, match=r"a worker after wait_minutes=0\.2: no quota"):
        wait.update(waiting=True)
    assert not said


def test_the_stopwatch_counts_only_while_it_runs(at):
    clock = stopwatch.Stopwatch(5, limit=60)
    for second, running in (0, False), (600, True), (610, True), (620, False), (900, True):
        at(second)
        clock.update(running)
    at(934)
    assert (clock.seconds, clock.expired) == (59, False)
    at(935)
    assert clock.expired


@pytest.mark.parametrize(
    ("code", "description", "fix"),
    [
        ("VcpuLimitExceeded", "You have requested more vCPU capacity than your limit of 0", "higher quota"),
        ("UnauthorizedOperation", "not authorized to perform: iam:PassRole", "permission"),
        ("InsufficientInstanceCapacity", "We do not have sufficient g5.12xlarge capacity", "another zone"),
        ("403", "Quota 'NVIDIA_L4_GPUS' exceeded", "higher quota"),
        ("ZONE_RESOURCE_POOL_EXHAUSTED", "The zone does not have enough resources", "another zone"),
        ("InvalidAMIID.Malformed", "Invalid id: YOUR_AMI", "ray monitor"),
    ],
)
def test_the_clouds_last_error_is_passed_on_with_its_fix(code, description, fix):
    second_version = f"Failed to launch 2 nodes of type gpu: {NodeLaunchException(code, description, None)}"
    first_version = f"Failed to launch 2 node(s) of type gpu. ({code}): {description}"
    for line in first_version, second_version:
        log = f"INFO Failed to launch 1 nodes of type gpu: an older one\nINFO x.py:1 -- {line}\nINFO later\n"
        cause, _, advice = autoscaler.with_fix(autoscaler.logged_failure(log)).rpartition(". ")
        assert cause == line and fix in advice


def test_the_status_gives_starting_nodes_and_only_new_failures():
    def launch(count, **failure):
        return LaunchRequest("g5.12xlarge", "gpu", count, LaunchRequest.Status.PENDING, 0, **failure)

    status = ClusterStatus(
        pending_nodes=[NodeInfo("g5.12xlarge", "gpu", "i-1", "")],
        pending_launches=[launch(2)],
        failed_launches=[launch(1, failed_ts_s=100, details="refused")],
    )
    assert autoscaler.starting_nodes(status) == "3 of type gpu"
    assert [autoscaler.reported_failure(status, since) for since in (50, 150)] == ["refused", None]
