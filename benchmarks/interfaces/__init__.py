"""The speed of every feature at each interface. `__main__.py` has the usage."""

import os

# The libraries read these as they are imported, here and in every command.
for _library in "OMP", "OPENBLAS", "MKL", "NUMBA":
    os.environ[f"{_library}_NUM_THREADS"] = "1"
