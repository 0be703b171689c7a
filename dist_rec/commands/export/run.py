"""`export` from start to end. The driver holds only counts."""

from collections.abc import Collection
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from dist_rec.commands.export.article_lists import ArticleLists
from dist_rec.commands.export.audiences import AudienceLists
from dist_rec.commands.export.files import check_target, file_format, join_parts
from dist_rec.commands.export.history_lists import HistoryLists
from dist_rec.commands.export.item_lists import ItemLists
from dist_rec.commands.export.job import Job
from dist_rec.commands.export.together import TogetherLists
from dist_rec.commands.export.vectors import Embeddings, NeighbourLists
from dist_rec.commands.hardware import executor_for
from dist_rec.commands.idle_keys import idle_in_export, warn_of_idle_keys
from dist_rec.config import DeviceOptions, ExportConfig
from dist_rec.core.console import say
from dist_rec.core.errors import DistRecError
from dist_rec.data.read.files import find_inputs
from dist_rec.recommend.opening import FILE_KEYS, open_saved
from dist_rec.recommend.searching import described
from dist_rec.search.shortlist_index import FEWEST_CODED
from dist_rec.storage.manifest import digest, write_manifest
from dist_rec.storage.outputs import write_receipt
from dist_rec.storage.steps import remove_abandoned_steps, steps_towards
from dist_rec.storage.storage import Location, resolve_output, storage_root

_JOBS: dict[str, type[Job]] = {
    "reviews": ItemLists,
    "articles": ArticleLists,
    "audience": AudienceLists,
    "neighbours": NeighbourLists,
    "together": TogetherLists,
    "embeddings": Embeddings,
}


class Exported(NamedTuple):
    out: Location
    rows: int
    first: list[list[str]]  # a header and the first rows; empty if there are none to show


def export(config: ExportConfig, given: Collection[str] = ()) -> Exported:
    bundle, config = open_saved(config)
    kind = _JOBS[bundle.kind if config.what == "top_k" else config.what]
    if kind is ItemLists and config.histories:
        kind = HistoryLists
    for key in FILE_KEYS:
        if getattr(config, key, None) and key not in kind.inputs:
            raise DistRecError(f"{key}= does not go with what={config.what}")
    for key in config.given_rules:
        if key not in kind.rule_keys:
            raise DistRecError(f"{key} does not go with what={config.what} of {bundle.kind}")
    if config.of and kind is not NeighbourLists:
        raise DistRecError("of= goes with what=neighbours")
    files = [
        file
        for key in kind.inputs
        if (path := getattr(config, key))
        for file in find_inputs(path, config.out)
    ]
    settings = asdict(config) | dict.fromkeys(entry.name for entry in fields(DeviceOptions))
    del settings["wait_minutes"]  # an unnamed export keeps the name that it has without this key
    name = f"{bundle.manifest['name']}-{digest([bundle.folder.uri, settings])[:8]}"
    default = (
        storage_root() / "exports" / (name if kind is Embeddings else f"{name}.{config.format or 'parquet'}")
    )
    check_target(out := resolve_output(config.out) if config.out else default)
    single = file_format(out)
    if kind is Embeddings and (single or config.format not in (None, "parquet")):
        raise DistRecError("what=embeddings writes Parquet files and an index; give a folder as out=")
    if single and config.format not in (None, single):
        raise DistRecError(f"format={config.format} contradicts out={out}")
    suffix, has_vectors = single or config.format or "parquet", bundle.model_class.has_vectors
    is_large = (bundle.sizes.all_users if config.of == "users" else bundle.sizes.items) >= FEWEST_CODED
    warn_of_idle_keys(given, idle_in_export(config, bundle.kind, has_vectors, is_large, bool(files), suffix))

    if not config.out:
        remove_abandoned_steps(out.parent)
    key = digest([bundle.manifest, settings, [file.stamp() for file in files]])
    with (
        executor_for(config, [bundle.folder, *files], [out]) as executor,
        steps_towards(out, key, executor) as steps,
    ):
        job = kind(bundle, config, steps.folder, suffix)
        plan: dict[str, Any] = {"lists": job.lists, "report": {}, "search": {}}
        if job.needs_plan:
            plan = steps.once("reading the request", job.plan)
        for note in plan.get("notes", []):
            say(note)
        report = {label: count for label, count in plan["report"].items() if count}
        for label, count in report.items():
            say(f"{count:,} {label}")
        job.cut(plan["lists"])
        job.before_parts(steps, plan)
        parts = range(max(kind is not Embeddings, -(-plan["lists"] // job.part_lists)))
        written = steps.each("writing parts", job.write, parts, on_device=kind is not Embeddings)
        rows, search = (
            sum(part["rows"] for part in written),
            plan["search"] or (written and written[0]["search"]),
        )
        if search:
            say(described(search))
        result = job.result
        if not single:
            write_manifest(
                result,
                "export",
                {"what": config.what, "rows": rows, "report": report, "search": search or {}}
                | job.described(),
            )
        elif len(parts) == 1:
            result = job.part_file(0)
        else:
            sources, result, schema = (
                [job.part_file(n) for n in parts],
                steps.folder / f"joined.{single}",
                job.schema,
            )
            steps.once("joining the parts", lambda resources: join_parts(sources, result, schema))
        if single:
            check_target(out)  # a file may have arrived there since the first check
            write_receipt(result, out)
        steps.publish(result, out)
    first = written[0]["first"] if written else []
    return Exported(out, rows, first and [job.schema.names, *first])
