"""The keys of `doctor` and `demo`."""

from dataclasses import dataclass

from dist_rec.config.options import option


@dataclass
class DoctorConfig:
    out: str | None = option(None, "the storage root to try; null is DIST_REC_STORAGE")
    device: str = option("auto", "cuda requires a GPU; cpu leaves GPUs out", choices=("auto", "cpu", "cuda"))
    wait_minutes: float | None = option(20.0, "longest wait for a cluster's nodes; null: no limit", above=0)


@dataclass
class DemoConfig:
    out: str = option("demo_data", "the folder to write")
