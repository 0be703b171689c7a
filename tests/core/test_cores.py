"""Thread pools follow the cores that the process may use, and do not spin on them."""

import os
import subprocess
import sys

import pytest

CODE = """
import pyarrow, scipy.linalg, threadpoolctl, torch
from dist_rec.config import DeviceOptions
from dist_rec.commands.hardware import this_process

torch.set_num_threads(8)
pyarrow.set_cpu_count(8)
threadpoolctl.threadpool_limits(8, "blas")
this_process(DeviceOptions(device="cpu"))
pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
print(torch.get_num_threads(), pyarrow.cpu_count(), *pools)
this_process(DeviceOptions(device="cpu", cpus_per_worker=3))
print(torch.get_num_threads())
"""


def test_pools_sized_by_the_machine_shrink_to_the_quota_and_a_chosen_size_stands():
    quota = {"LOKY_MAX_CPU_COUNT": "1"}  # joblib takes it as it does a cgroup's, which only root can set
    printed = subprocess.check_output([sys.executable, "-c", CODE], env=os.environ | quota, text=True)
    assert printed.splitlines() == ["1 1 1", "3"]


def run(code, **variables):
    unset = "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"
    environment = {name: value for name, value in os.environ.items() if name not in unset} | variables
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_importing_the_package_shortens_the_spins_unless_the_user_has_chosen(chosen, spins):
    assert run("import dist_rec, os; print(os.environ.get('GOMP_SPINCOUNT'))", **chosen) == spins
