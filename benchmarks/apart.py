"""A rival that runs in a process of its own, so that neither side's settings or heap slow the other."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_USUAL = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own, which importing dist_rec shortens
# glibc hands large blocks back to Linux as they are freed, unless something else lies above them in the heap.
# Each page then faults again in the next step. How many do varies between runs, so here none is given back.
_KEPT_MEMORY = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}"}
_SERVE = """
import sys, torch
sys.stdout = sys.stderr
for statement in sys.stdin:
    exec(statement)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    print(file=sys.__stdout__, flush=True)
"""

Run = Callable[[str], None]


@contextmanager
def apart(checkout: Path, **variables: str) -> Iterator[Run]:
    """Yield a function that runs a line of Python in a process that imports from `checkout`."""
    environment = os.environ | _USUAL | variables | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-P", "-c", _SERVE]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as child:

        def run(statement: str) -> None:
            print(statement, file=child.stdin, flush=True)
            if not (child.stdout and child.stdout.readline()):
                raise SystemExit(f"the other process failed in: {statement}")

        yield run


@contextmanager
def plain_twin_apart() -> Iterator[Run]:
    """The same for a plain twin, in the conditions that suit it best."""
    with apart(Path(__file__).parents[1], **_KEPT_MEMORY) as run:
        run("torch.set_flush_denormal(True)")  # before torch starts its threads, which inherit it
        yield run
