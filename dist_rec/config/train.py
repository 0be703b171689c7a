"""The keys of `train`, `tune` and `compare`."""

from dataclasses import dataclass, field
from typing import Any

from dist_rec.config.data import PrepareConfig
from dist_rec.config.options import mapping, option

OLDER_BY_HELP = "articles: a column of dates or years; a search lists only those older than the query"


@dataclass
class ProtocolOptions:
    """What counts as a hit when a list is scored, and what the list may hold."""

    target: str | None = option(
        None, "the events that are hits, as purchase, [cart,purchase] or all; null: the strongest common ones"
    )
    seen: str = option(
        "auto",
        "whether a user's own items are listed and are hits; auto keeps them if users come back to items",
        choices=("auto", "hide", "keep"),
    )
    hide: str = option(
        "seen",
        "what seen=hide leaves out of a scored list; train_positives, the TAFA paper's protocol, implies it",
        choices=("seen", "train_positives"),
    )


@dataclass
class ScopeOptions:
    scope: str = option(
        "auto",
        "articles: judge by the lists' own candidates, or by a search; auto searches for lists of positives",
        choices=("auto", "candidates", "corpus"),
    )
    older_by: str | None = option(None, OLDER_BY_HELP)


@dataclass
class TrackingOptions:
    mlflow: str | None = option(None, "an MLflow experiment to record in, at MLFLOW_TRACKING_URI")


@dataclass
class ModelConfig:
    """Base of the hyperparameter classes that sit beside each model."""


@dataclass
class TrainConfig(TrackingOptions, ScopeOptions, ProtocolOptions, PrepareConfig):
    name: str = ""  # MODEL
    model: ModelConfig = field(default_factory=ModelConfig)
    workers: int = option(1, "training processes; more than one runs DDP on Ray Train", at_least=1)
    epochs: int = option(100, "most passes over the training data", at_least=1)
    patience: int | None = option(
        10, "epochs without a better validation score; 0 grows with the run, and null is no limit", at_least=0
    )
    valid_sample: int | None = option(
        None, "users, events of sessions or queries that each epoch is validated on; null: all", at_least=1
    )
    validate_every: int | None = option(
        None,
        "epochs between validations; null spaces them out if they would take most of the time",
        at_least=1,
    )
    batch_size: int = option(100, "users or queries in a step, over all workers", at_least=1)
    lr: float = option(1e-3, "Adam's learning rate", above=0)
    scale_batch: bool = option(
        False, "grow batch_size and lr with the data and the workers; giving either of them turns it off"
    )
    lr_schedule: str = option(
        "constant", "how the learning rate decays over `epochs`", choices=("constant", "linear", "cosine")
    )
    warmup_steps: int = option(0, "steps over which the learning rate rises from 0", at_least=0)
    clip_norm: float | None = option(None, "clip the gradients to this total norm; null: no limit", above=0)
    averaging: float = option(0.0, "decay of a moving average of the weights; 0: none", at_least=0, below=1)
    seed: int = option(0, "seed of the initial weights, the order and dropout", at_least=0, below=2**32)
    refit: bool = option(True, "end by training on all rows; the metrics stay those from before")
    replace: bool = option(False, "let other data or settings take over the run in out=, as its next version")
    precision: str = option("auto", "auto is bf16 on GPUs that have it", choices=("auto", "fp32", "bf16"))
    checkpoint_minutes: float = option(10.0, "also checkpoint this often inside an epoch", at_least=0)
    restarts: int = option(3, "times in an hour that lost workers are started again", at_least=0)


@dataclass
class TuneConfig(TrainConfig):
    trials: int | None = option(12, "grid points to try, the defaults first; null: all of them", at_least=1)
    minutes: float | None = option(None, "time budget of the search", above=0)
    sampler: str = option(
        "climb", "climb tries the best trial's neighbours on the grid", choices=("climb", "random")
    )
    scheduler: str = option("asha", "asha stops weak trials early", choices=("asha", "none"))
    grace_epochs: int = option(10, "epochs that a trial gets before asha may stop it", at_least=1)
    search: dict[str, Any] = mapping("the grid, such as search.lr=[0.001,0.003]")


@dataclass
class CompareConfig(TrackingOptions, ScopeOptions, ProtocolOptions, PrepareConfig):
    models: list[str] = field(
        default_factory=list,
        metadata={"help": "models or presets, such as [wrmf,tafa]; []: those that suit the data"},
    )
    trials: int | None = option(20, "grid points that each model may try; null: all of them", at_least=1)
    minutes: float | None = option(None, "time that each model may search for", above=0)
    epochs: int | None = option(None, "a cap on every model's epochs", at_least=1)
    seeds: int = option(3, "seeds that each model's best settings are trained with", at_least=1)
    slow_minutes: float | None = option(None, "a model that trains for longer gets one seed", at_least=0)
    workers: int = option(1, "training processes of each trial", at_least=1)
