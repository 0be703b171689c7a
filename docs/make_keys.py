"""Print keys.md from the configs. `make docs` writes it, and a test holds it current."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from dist_rec.commands.command import model_command_config
from dist_rec.commands.main import COMMANDS
from dist_rec.config import TrainConfig, shown
from dist_rec.models import MODELS

INTRODUCTION = """# Keys

Every setting is a `key=value` word. `dist-rec COMMAND --help` shows the dozen that matter most, and
`--help-all` all those of the command and its MODEL. `make docs` generates this page from the code.

An unknown key is an error that names the nearest one. A key that has no effect, such as `lr` for `ease`,
gets a warning. If the result would then differ from what the key asks for, as with `split_by=time` for
articles, the command stops. `train` and `tune` also take `preset=NAME`, a file of `configs/preset/`."""
FEWEST_SHARED_KEYS = 3  # that a model names, where an earlier model has them in its table
HEADER = "| key | default | meaning |\n|---|---|---|"


def rows(config: Any, prefix: str = "") -> Iterator[str]:
    for entry in fields(config):
        if entry.metadata:
            choices = ", ".join(f"`{choice}`" for choice in entry.metadata.get("choices", ()))
            meaning = entry.metadata["help"] + (f" ({choices})" if choices else "")
            yield f"| `{prefix}{entry.name}` | `{shown(getattr(config, entry.name))}` | {meaning} |"


def named(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def command_sections() -> Iterator[str]:
    """Keys that several commands share are listed once."""
    commands_of, groups = defaultdict(list), defaultdict(list)
    for verb, command in COMMANDS.items():
        for row in rows(command.config()):
            commands_of[row].append(verb)
    for row, verbs in commands_of.items():
        groups[named(verbs)].append(row)
    for title in sorted(groups, key=lambda title: -title.count(",")):
        yield "\n".join([f"### {title}\n", HEADER, *groups[title]])


def changed(config: Any, usual: Any, prefix: str = "") -> list[str]:
    values = {entry.name: getattr(config, entry.name) for entry in fields(usual) if entry.metadata}
    return [f"{prefix}{key}={shown(value)}" for key, value in values.items() if value != getattr(usual, key)]


def model_sections() -> Iterator[str]:
    """Models with the same keys share a table, which has the first one's defaults."""
    families = defaultdict(list)
    for name, kind in MODELS.items():
        families[kind.Config].append(model_command_config(TrainConfig, [name]))
    listed: dict[str, list[str]] = {}
    for configs in families.values():
        first, parts = configs[0], [f"### {named([config.name for config in configs])}"]
        table = list(rows(first.model, "model."))
        relative = max(listed, key=lambda name: len(set(table) & set(listed[name])), default="")
        listed[first.name] = table
        shared = [row for row in table if relative and row in listed[relative]]
        if len(shared) >= FEWEST_SHARED_KEYS:
            names = ", ".join(row.split()[1] for row in shared)
            parts.append(f"These keys are as in `{relative}`: {names}.")
            table = [row for row in table if row not in shared]
        if table:
            parts.append("\n".join([HEADER, *table]))
        if MODELS[first.name].learns_by_gradient and (training := changed(first, TrainConfig())):
            parts.append(f"`{first.name}` trains with `{' '.join(training)}`.")
        for other in configs[1:]:
            if differences := changed(other, first) + changed(other.model, first.model, "model."):
                parts.append(f"`{other.name}` differs by `{' '.join(differences)}`.")
        if parts[1:]:
            yield "\n\n".join(parts)


def page() -> str:
    return (
        "\n\n".join([INTRODUCTION, "## Commands", *command_sections(), "## Models", *model_sections()]) + "\n"
    )


if __name__ == "__main__":
    print(page(), end="")
