"""A GPU machine may have torch's own stack and little else. The GPU tests and benchmarks must load there."""

import subprocess
import sys

import pytest
import torch

from benchmarks import gpu
from tests.helpers import ROOT

ABSENT = """ray faiss implicit ot uvicorn pydantic fastapi starlette httpx prometheus_client pandas matplotlib
    rich pooch requests psutil xdist boto3 botocore google.cloud mlflow moto"""

PROGRAM = f"""
import sys
from importlib.machinery import PathFinder
class Bare(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {ABSENT.split()} else super().find_spec(name, path, target)
sys.meta_path[sys.meta_path.index(PathFinder)] = Bare
import pytest, benchmarks.gpu, benchmarks.top_k
from tests.helpers import run
run("train", "autorec", "data=demo", "model.dim=4", "epochs=1", "device=cpu", "out=" + sys.argv[1])
run("export", "run=" + sys.argv[1], "device=cpu", "out=" + sys.argv[1] + ".parquet")
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "-q", "--disable-plugin-autoload"]))
"""


def test_a_bare_machine_trains_exports_and_collects_the_gpu_tests(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "run")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "test_gpu_commands.py::" in result.stdout
    # A whole file may be skipped only for FAISS, which the tests in it search with.
    assert all("'faiss'" in line for line in result.stdout.splitlines() if line.startswith("SKIPPED"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_without_a_gpu_no_figure_is_written(tmp_path):
    with pytest.raises(SystemExit, match="sees no CUDA device"):
        gpu.main(["--out", str(tmp_path / "gpu.json")], tmp_path)
    assert not list(tmp_path.iterdir())
