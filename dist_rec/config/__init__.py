"""Every command's keys: type, default, allowed values and help, each written once."""

from dist_rec.config.data import FIVE_STAR_THRESHOLD, DataOptions, PrepareConfig, ReadOptions
from dist_rec.config.devices import DeviceOptions
from dist_rec.config.evaluate import EvaluateConfig, ReportConfig
from dist_rec.config.lists import MOST_K, MOST_PERSONALISATION, SEEN, ExportConfig, ListOptions, RunOptions
from dist_rec.config.options import check, option, shown, subset
from dist_rec.config.serve import ServeConfig
from dist_rec.config.tools import DemoConfig, DoctorConfig
from dist_rec.config.train import (
    CompareConfig,
    ModelConfig,
    ProtocolOptions,
    ScopeOptions,
    TrainConfig,
    TuneConfig,
)
from dist_rec.config.update import UpdateConfig

__all__ = [
    "FIVE_STAR_THRESHOLD",
    "MOST_K",
    "MOST_PERSONALISATION",
    "SEEN",
    "CompareConfig",
    "DataOptions",
    "DemoConfig",
    "DeviceOptions",
    "DoctorConfig",
    "EvaluateConfig",
    "ExportConfig",
    "ListOptions",
    "ModelConfig",
    "PrepareConfig",
    "ProtocolOptions",
    "ReadOptions",
    "ReportConfig",
    "RunOptions",
    "ScopeOptions",
    "ServeConfig",
    "TrainConfig",
    "TuneConfig",
    "UpdateConfig",
    "check",
    "option",
    "shown",
    "subset",
]
