"""Keys that the user gave and that have no effect.

Each function returns, for the keys that would be idle in a command, the reason. Such a key gets a warning,
unless the result would then differ from what it asks for.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from typing import Any

from dist_rec.commands.hardware import on_a_cluster
from dist_rec.config import (
    CompareConfig,
    DataOptions,
    EvaluateConfig,
    ExportConfig,
    ReadOptions,
    RunOptions,
    TrainConfig,
    TuneConfig,
    shown,
)
from dist_rec.config.composition import with_values
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.data.prepare.sources import Source
from dist_rec.data.prepared import Prepared

Idle = dict[str, str]

_OF_RATINGS = ("positive_above", "unrated")
_OF_ROWS = (*_OF_RATINGS, "events", "repeats", "year", "k_core", "split_by", "valid_from", "test_from")
_OF_WORDS = ("vectors", "vector_dim")
_OF_CONTENT = ("k_core", "repeats", "split_seed", "article_text")  # their defaults are choices too
_OF_STEPS = ("lr", "lr_schedule", "warmup_steps", "batch_size", "scale_batch", "clip_norm", "precision")
_OF_EPOCHS = ("epochs", "patience", "validate_every", "averaging", "checkpoint_minutes", "grace_epochs")
_OF_FILES = tuple(entry.name for entry in fields(ReadOptions))


class Unmet(str):
    """The reason why a key's rule cannot be applied. Going on without it would give a wrong result."""


def warn_of_idle_keys(given: Collection[str], idle: Mapping[str, str]) -> None:
    """Warn of each given key that is idle, or stop if its reason is `Unmet`."""
    for key in dict.fromkeys(given):
        reason = idle.get(key) or idle.get(key.partition(".")[0])
        if isinstance(reason, Unmet):
            raise DistRecError(f"{key}= cannot be applied: {reason}; change that, or leave the key out")
        if reason:
            say(f"warning: {key}= has no effect: {reason}")


def _because(reason: str, *keys: str) -> Idle:
    return dict.fromkeys(keys, reason)


def _unmet(config: Any, reason: str, *keys: str) -> Idle:
    """A key that has its default value asks for nothing, so it only gets the warning."""
    defaults = asdict(DataOptions())  # the default of every other such key is null
    return {key: reason if getattr(config, key) == defaults.get(key) else Unmet(reason) for key in keys}


def idle_in_data(options: DataOptions, source: Source | Prepared, data: Prepared) -> Idle:
    idle = Idle()
    if isinstance(source, Prepared):
        idle |= _idle_once_prepared(options, data)
    else:
        files = [
            file for table in (*source.tables.values(), source.catalogue, source.profiles) for file in table
        ]
        if all(file.name.endswith(".parquet") for file in files):
            idle |= _because("no text file is read", "encoding", "quotes")
        if not options.items:
            idle["item_columns"] = "no items= is given"
        if not options.profiles:
            idle["profile_columns"] = "no profiles= is given"
    if options.vectors != "corpus":
        idle["vector_dim"] = "it is the width of vectors=corpus"
    if data.kind == "articles":
        return idle | _unmet(options, "it is for reviews, and this data is articles", *_OF_ROWS)
    idle["article_text"] = "it is for articles, and this data is reviews"
    if headers := data.manifest["headers"]:
        if "rating" not in headers:
            idle |= _unmet(options, "the data has no ratings (columns.rating= names them)", *_OF_RATINGS)
        if "timestamp" not in headers and not {"catalogue", "profiles"} & data.manifest.keys():
            idle |= _unmet(options, "the data has no times (columns.timestamp= names them)", "date_format")
    if not data.sizes.words:
        vectors = () if options.vectors == "none" else _OF_WORDS
        idle |= _because("the data has no text", *vectors, "max_vocabulary")
    return idle


def _idle_once_prepared(options: DataOptions, data: Prepared) -> Idle:
    idle = Idle()
    used = data.manifest["options"]
    values = asdict(options)
    for key in {entry.name for entry in fields(DataOptions)} & used.keys():
        if values[key] != used[key]:
            reason = f"the data is already prepared, with {key}={shown(used[key])}"
            idle[key] = Unmet(reason) if key in _OF_CONTENT else reason
    return idle


def idle_in_training(config: TrainConfig, source: Source | Prepared, data: Prepared) -> Idle:
    """Of `train` or `tune`."""
    # `prepare` needs no torch.
    from dist_rec.evaluation.scope import Scope
    from dist_rec.models import model_class

    kind, idle = model_class(config.name), idle_in_data(config, source, data)
    # A key counts if it has an effect anywhere in the search.
    search = config.search if isinstance(config, TuneConfig) else {}
    switches = [{key: value} for key, values in search.items() for value in values if isinstance(value, bool)]
    models = [config.model, *(with_values(config, switch).model for switch in switches)]
    for key in set.intersection(*(kind.idle_keys(model, data.sizes) for model in models)):
        idle[f"model.{key}"] = f"{config.name} does not use it with this data and these settings"
    if config.vectors != "none" and not any(map(kind.reads_word_vectors, models)):
        idle |= _because(f"{config.name} reads no word vectors with these settings", *_OF_WORDS)
    if not kind.may_read_sentences():
        idle["encoder"] = f"{config.name} does not read the data's sentence vectors"
    if not data.scorable("valid"):
        idle |= _because("no validation row is a positive", "patience", "valid_sample", "validate_every")
    if not kind.learns_by_gradient:
        idle |= _because(f"{config.name} is fitted in one call", *_OF_STEPS, *_OF_EPOCHS)
    idle |= _idle_protocol(config, data)
    if data.kind == "articles" and not Scope.of(config.scope, data.manifest).searches:
        idle |= _unmet(config, "only scope=corpus searches", "older_by")
    if isinstance(config, TuneConfig):
        if config.scheduler == "none":
            idle["grace_epochs"] = "scheduler=none stops no trial early"
        return idle | {f"search.{key}": str(reason) for key, reason in idle.items()}
    if not kind.seeded:
        idle["seed"] = f"{config.name} draws no random numbers"
    if config.workers == 1 and not on_a_cluster():
        idle["restarts"] = "one worker trains in this process"
    return idle


def idle_in_comparison(config: CompareConfig, source: Source | Prepared, data: Prepared) -> Idle:
    from dist_rec.models import model_class

    kinds = [model_class(name) for name in config.models]
    idle = idle_in_data(config, source, data) | _idle_protocol(config, data)
    if not any(kind.learns_by_gradient for kind in kinds):
        idle["epochs"] = "each of these models is fitted in one call"
    if config.seeds == 1:
        idle["slow_minutes"] = "every model gets one seed anyway"
    if not any(kind.seeded for kind in kinds):
        idle |= _because("none of these models draws random numbers", "seeds", "slow_minutes")
    return idle


def _idle_protocol(config: TrainConfig | CompareConfig, data: Prepared) -> Idle:
    if data.kind == "articles":
        return _because("it is for reviews, and this data is articles", "hide", "seen", "target")
    reason = "it is for articles, and this data is reviews"
    return _because(reason, "scope") | _unmet(config, reason, "older_by")


def idle_in_evaluation(
    config: EvaluateConfig, kind: str, has_vectors: bool, is_large: bool, searches: bool
) -> Idle:
    idle = _idle_in_search(config, has_vectors, is_large, reads_files=bool(config.judgments or config.lists))
    if config.judgments:
        idle["split"] = "judgments= is scored, not a split"
    if kind == "articles" and not searches:
        idle |= _because("only scope=corpus searches", "index", "recall", "pool")
        idle |= _unmet(config, "only scope=corpus searches", "older_by")
    return idle


def idle_in_export(
    config: ExportConfig, kind: str, has_vectors: bool, is_large: bool, reads_files: bool, suffix: str
) -> Idle:
    idle = _idle_in_search(config, has_vectors, is_large, reads_files)
    if suffix != "csv":
        idle["spreadsheet"] = "it is for CSV"
    if not (config.feedback and (config.queries or config.candidates)):
        idle["personalisation"] = "it weighs feedback= against queries= or candidates="
    if not (reads_files or config.where):
        idle["unknown"] = "no file of ids is given"
    if config.candidates:
        idle |= _because("candidates= are ranked without a search", "index", "recall", "pool")
    if kind == "articles":
        idle["split"] = "it is for reviews, and this model is for articles"
    if config.what != "top_k":
        idle |= _because("it is for what=top_k", "pool")
        idle |= _unmet(config, "it is for what=top_k", "older_by")
    if config.what not in ("top_k", "audience"):
        idle |= _unmet(config, "it is for what=top_k or audience", "split")
    if config.what == "neighbours":
        idle |= _unmet(config, "neighbours are found without the biases", "popularity")
    if config.what == "together":
        idle |= _because("what=together is counted from baskets, without a search", "index", "recall")
        idle |= _unmet(config, "what=together is counted from baskets", "popularity")
    if config.what == "embeddings" and not config.names_approximate_index:
        idle["k"] = "what=embeddings writes no lists"
    return idle


def _idle_in_search(config: RunOptions, has_vectors: bool, is_large: bool, reads_files: bool) -> Idle:
    idle = {} if reads_files else _because("no file is read", *_OF_FILES)
    if not (config.names_approximate_index or (config.index == "auto" and is_large and has_vectors)):
        idle["recall"] = f"index={config.index} searches exactly"
    if not has_vectors:
        idle["index"] = "this model scores without vectors"
    return idle
