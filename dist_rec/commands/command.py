"""What the commands share: parsing, help and one-line errors.

Commands import the heavy libraries only after this has dealt with `--help`.
"""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from dist_rec.config import TrainConfig, shown
from dist_rec.core.credentials import forget_keys
from dist_rec.core.errors import DistRecError, actionable
from dist_rec.storage.readers import command_scope

C = TypeVar("C", bound=TrainConfig)


@dataclass(frozen=True)
class Command:
    usage: str
    config: type
    run: Callable[[list[str]], None]
    main_keys: str = ""  # those that `--help` shows a newcomer, if there are too many to show all

    def main(self, words: Sequence[str] | None = None) -> int:
        words = list(process_words() if words is None else words)
        if {"-h", "--help", "--help-all"} & set(words):
            return _guarded(lambda: print(self._help(words)))
        return _guarded(lambda: self.run(words))

    def _help(self, words: list[str]) -> str:
        named = [word for word in words[:1] if not word.startswith("-") and "=" not in word]
        config = self.config()
        if named and isinstance(config, TrainConfig):
            config = model_command_config(type(config), named)
        lines = _key_lines(config)
        if isinstance(config, TrainConfig):
            lines |= _key_lines(config.model, "model.")
        usage = self.usage.strip()
        if "--help-all" in words or not self.main_keys:
            return "\n".join([usage, "", "Keys, with their defaults:", *lines.values()])
        main_lines = [lines[key] for key in self.main_keys.split()]
        others = f"--help-all lists {len(lines) - len(main_lines)} more."
        return "\n".join([usage, "", "The main keys, with their defaults:", *main_lines, "", others])


def process_words() -> list[str]:
    """Return the command line. The process is then ours, so its garbage collection is set to suit.

    Importing torch makes a million objects that live to the end. Walking them in each full collection, and
    again at the exit, would take a third of a short command's time.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)
    return sys.argv[1:]


def model_command_config(kind: type[C], words: list[str]) -> C:
    """The config of `VERB MODEL key=value ...`."""
    from dist_rec.config.composition import compose_model_config
    from dist_rec.models import MODELS, model_class

    names = [word for word in words if "=" not in word]
    if not names:
        raise DistRecError(f"name a MODEL, one of: {', '.join(MODELS)}")
    rest = list(words)
    rest.remove(names[0])
    return compose_model_config(kind, names[0], model_class(names[0]).Config(), rest)


def run_table(results: dict[str, Any]) -> str:
    """Of what `train` or `tune` returned."""
    from dist_rec.evaluation.scope import VALID_IS_OPTIMISTIC

    lines = [metrics_table({split: results[split] for split in ("test", "valid")})]
    if "scored_against" in results and (results["test"] or results["valid"]):
        lines.append(results["scored_against"])
    if results["valid"]:
        lines.append(VALID_IS_OPTIMISTIC)
    return "\n".join(lines)


def metrics_table(columns: dict[str, Any]) -> str:
    """Each split's metrics as mean and 95% interval."""
    from dist_rec.core.console import aligned
    from dist_rec.evaluation.scope import split_title

    columns = {split: metrics for split, metrics in columns.items() if metrics}
    if not columns:
        return "no held-out row is a positive, so there are no metrics"

    def cell(estimate: dict[str, float] | None) -> str:
        return f"{estimate['mean']:.4f} +/- {estimate['ci95']:.4f}" if estimate else ""

    names = dict.fromkeys(name for metrics in columns.values() for name in metrics)
    header = [
        "",
        *(split_title(split, metrics) for split, metrics in columns.items()),
    ]
    return aligned([header, *([name, *(cell(m.get(name)) for m in columns.values())] for name in names)])


def _key_lines(config: Any, prefix: str = "") -> dict[str, str]:
    lines = {}
    for entry in fields(config):
        if entry.metadata:
            choices = "|".join(map(str, entry.metadata.get("choices", ())))
            setting = f"{prefix}{entry.name}={shown(getattr(config, entry.name))}"
            line = f"  {setting:<28} {entry.metadata['help']}"
            lines[prefix + entry.name] = f"{line} [{choices}]" if choices else line
    return lines


def _guarded(action: Callable[[], None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an id or a title may be beyond the locale
    try:
        with command_scope():
            action()
    except Exception as error:
        if os.environ.get("DIST_REC_TRACEBACK") or not (problem := actionable(error)):
            raise
        print("error:", " ".join(str(problem).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted; the same command goes on from its last checkpoint", file=sys.stderr)
        return 130
    finally:
        forget_keys()
    return 0
