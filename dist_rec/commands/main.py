"""The command line: a module for each command, and `dist-rec`, which picks one."""

import sys
from collections.abc import Sequence

from dist_rec.commands import (
    compare,
    demo,
    doctor,
    evaluate,
    export,
    prepare,
    report,
    reproduce,
    serve,
    train,
    tune,
    update,
)
from dist_rec.commands.command import process_words
from dist_rec.core.errors import masked, nearest

COMMANDS = {
    "prepare": prepare.COMMAND,
    "train": train.COMMAND,
    "tune": tune.COMMAND,
    "evaluate": evaluate.COMMAND,
    "export": export.COMMAND,
    "update": update.COMMAND,
    "serve": serve.COMMAND,
    "compare": compare.COMMAND,
    "report": report.COMMAND,
    "reproduce": reproduce.COMMAND,
    "doctor": doctor.COMMAND,
    "demo": demo.COMMAND,
}


def main(words: Sequence[str] | None = None) -> int:
    verb, *rest = (process_words() if words is None else words) or ["--help"]
    if verb in COMMANDS:
        return COMMANDS[verb].main(rest)
    if verb not in ("-h", "--help"):
        problem = f"unknown command {masked(verb)!r}; the nearest is {nearest(verb, COMMANDS)!r}"
        print(f"error: {problem}", file=sys.stderr)
        return 1
    print("usage: dist-rec COMMAND [MODEL] [key=value ...]\n")
    for name, command in COMMANDS.items():
        print(f"  {name:<10}{command.usage.strip().splitlines()[0]}")
    print("\n`dist-rec COMMAND --help` lists a command's main keys, with examples.")
    return 0
