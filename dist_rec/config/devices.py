"""The keys that choose the hardware."""

from dataclasses import dataclass

from dist_rec.config.options import option
from dist_rec.core.errors import DistRecError


@dataclass
class DeviceOptions:
    device: str = option("auto", "auto takes GPUs where there are any", choices=("auto", "cpu", "cuda"))
    gpus_per_worker: float | None = option(
        None, "GPUs that a worker reserves; null is 1 on cuda, or a share for small trials", at_least=0
    )
    cpus_per_worker: int | None = option(None, "threads of a worker; null shares the cores out", at_least=1)
    wait_minutes: float | None = option(None, "longest wait for a cluster's workers; null: no limit", above=0)

    def wanted_device(self) -> str:
        """`device`, with `auto` settled by `gpus_per_worker` if that is given."""
        if self.gpus_per_worker is None:
            return self.device
        implied = "cuda" if self.gpus_per_worker else "cpu"
        if self.device not in ("auto", implied):
            raise DistRecError(f"device={self.device} contradicts gpus_per_worker={self.gpus_per_worker:g}")
        return implied
