"""From `data=SOURCE` to a prepared folder: open it, find it in the cache, or build it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from dist_rec.config import FIVE_STAR_THRESHOLD, DataOptions, PrepareConfig, subset
from dist_rec.core.console import aligned, say
from dist_rec.core.errors import DistRecError, Interrupted
from dist_rec.data.demo.reviews_and_articles import demo_articles, demo_reviews
from dist_rec.data.demo.shop import shop_catalogue, shop_events
from dist_rec.data.interactions import summary
from dist_rec.data.interactions.events import checked_events
from dist_rec.data.interactions.prepare.dates import split_moments
from dist_rec.data.prepare.losses import heavy_losses
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import Prepared
from dist_rec.data.read.columns import check_mapping
from dist_rec.data.read.downloads import DATA_SETS, VECTORS, data_file, vector_file
from dist_rec.data.read.files import article_tables, find_files, table_name
from dist_rec.data.text.encoder_pins import pinned, split_pin
from dist_rec.data.text.sentences import encoder_identity, sentence_cache
from dist_rec.storage.integrity import find_damage
from dist_rec.storage.manifest import UNFINISHED, claim, digest, holds, write_manifest
from dist_rec.storage.migrate.manifests import new_fingerprint
from dist_rec.storage.outputs import outputs_among
from dist_rec.storage.steps import (
    Executor,
    Steps,
    ThisProcess,
    remove_abandoned_steps,
    remove_finished_steps,
    steps_towards,
)
from dist_rec.storage.storage import Location, match_inputs, resolve_output, storage_root

DEMOS = {"demo": None, "demo_articles": "articles", "demo_shop": "reviews"}
_DESCRIPTIONS = {
    "reviews": "reviews with user_id and item_id",
    "articles": "a folder with articles.*, or one file of articles",
}
RECIPE = 12  # raise it when the same input prepares differently, so that caches are rebuilt


@dataclass(frozen=True)
class Source:
    """Raw input that is known to exist."""

    name: str
    kind: str
    options: DataOptions
    tables: dict[str, list[Location]]  # each table's files; none for a demo
    key: str  # changes with the files and the options
    catalogue: Sequence[Location] = ()  # the files of `items`
    profiles: Sequence[Location] = ()

    @property
    def cached(self) -> Location:
        return storage_root() / "prepared" / self.key


def locate(config: PrepareConfig, kind: str | None = None, word_vectors: bool = True) -> Source | Prepared:
    """Find what `config.data` names. This is quick, so commands do it before they start anything.

    `kind` is what the model needs, and makes `demo` stand for that kind's demo. Without
    `word_vectors`, none are fitted.
    """
    name = config.data or _demo_by_default(config)
    options = DataOptions(**subset(config, DataOptions))
    check_mapping(options.columns)
    split_moments(options, is_settled=False)
    options = replace(options, events=checked_events(options.events))
    if options.encoder and Path(options.encoder).is_dir():  # workers and later commands run elsewhere
        options = replace(options, encoder=str(Path(options.encoder).resolve()))
    if options.vectors not in ("corpus", "none", *VECTORS):
        options = replace(options, vectors=Location.of(options.vectors).uri)
    if options.items:
        options = replace(options, items=Location.of(options.items).uri)
    if options.profiles:
        options = replace(options, profiles=Location.of(options.profiles).uri)
    source = _find(name, options, kind, word_vectors)
    if kind not in (None, source.kind):
        raise DistRecError(f"this model trains on {_DESCRIPTIONS[kind]}, and data={config.data} is not that")
    if isinstance(source, Source):
        match_inputs(source.cached)  # the files' modes may have changed since they were cached
    return source


def _demo_by_default(config: PrepareConfig) -> str:
    """A bare command tries the product out. One that speaks of the user's own files has lost its `data=`."""
    for key in "out", "items", "profiles", "columns":
        if getattr(config, key):
            raise DistRecError(
                f"{key}= is given and data= is not; give data=SOURCE, or data=demo to try it out"
            )
    say("no data= is given, so this uses generated demo data")
    return "demo"


def _find(name: str, options: DataOptions, kind: str | None, word_vectors: bool) -> Source | Prepared:
    tables: dict[str, list[Location]] = {}
    if name in DEMOS:
        kind = DEMOS[name] or kind or "reviews"
    else:
        # In a `--working-dir` job, a relative path may also name what an earlier job prepared.
        for folder in Location.of(name), resolve_output(name):
            if holds(folder, "prepared"):
                return _checked(Prepared.open(folder), options)
        tables = article_tables(Location.of(name), kind) or _one_table(name, kind)
        kind = "reviews" if "reviews" in tables else "articles"
        if name not in DATA_SETS:
            tables = _without_outputs(tables, Location.of(name))
    if options.encoder:
        options = replace(options, encoder=pinned(options.encoder))
    if kind == "articles" and options.items:
        raise DistRecError("items= is for reviews; the articles' own file may have any further columns")
    if kind == "articles" and options.profiles:
        raise DistRecError("profiles= is for interactions; a model of articles knows no users")
    catalogue = _entry_files(options.items, tables)
    profiles = _entry_files(options.profiles, tables)
    if options.vectors == "corpus" and not word_vectors:
        options = replace(options, vectors="none")
    key = _key(kind, options, tables, catalogue + profiles)
    return Source(name, kind, options, tables, key, catalogue, profiles)


def _one_table(name: str, kind: str | None) -> dict[str, list[Location]]:
    """A file, or a folder of like files. It holds articles if the model needs them, or its name says so."""
    files = find_files(data_file(name))
    is_articles = kind == "articles" if kind else table_name(files[0]) == "articles"
    return {"articles" if is_articles and name not in DATA_SETS else "reviews": files}


def _key(kind: str, options: DataOptions, tables: dict[str, list[Location]], entries: list[Location]) -> str:
    vectors = [] if options.vectors in ("corpus", "none") else find_files(vector_file(options.vectors))
    stamps = [file.stamp() for file in chain(*tables.values(), vectors, entries)]
    encoder = options.encoder and encoder_identity(options.encoder)
    return digest([RECIPE, kind, asdict(options), stamps, encoder])


def _entry_files(path: str | None, tables: dict[str, list[Location]]) -> list[Location]:
    """A catalogue or profiles that lie in the folder of the rows are taken out of `tables`."""
    if not path:
        return []
    source = Location.of(path)
    files = _without_outputs({"items": find_files(source)}, source)["items"]
    uris = {file.uri for file in files}
    if rows := [file for file in tables.get("reviews", []) if file.uri not in uris]:
        tables["reviews"] = rows
    return files


def _without_outputs(tables: dict[str, list[Location]], source: Location) -> dict[str, list[Location]]:
    """An `out=` may lie in the data folder. If there is nothing else, the user means the outputs."""
    files = list(chain(*tables.values()))
    outputs = outputs_among(files, source)
    if len(outputs) in (0, len(files)):
        return tables
    say(f"passing over {len(outputs):,} files that dist_rec wrote, such as {min(map(str, outputs))}")
    kept = {name: [file for file in table if file not in outputs] for name, table in tables.items()}
    return {name: table for name, table in kept.items() if table}


def prepare(
    source: Source | Prepared, out: Location | None = None, executor: Executor | None = None
) -> Prepared:
    """The source as prepared data, at `out` or else in the cache."""
    if isinstance(source, Prepared):
        if out not in (None, source.folder):
            raise DistRecError(f"{source.folder} is already prepared; copy the folder to move it")
        defaults, used = _defaults(), source.options
        settings = " ".join(f"{key}={value}" for key, value in used.items() if value != defaults[key])
        say(f"using the prepared data in {source.folder}" + (f", made with {settings}" if settings else ""))
        return _introduced(source)
    folder = out or source.cached
    damage = _damage(source, folder)
    if not damage and _has_key(source, folder):
        say(f"using the prepared data in {folder}")
        remove_finished_steps(folder, source.key)
        return _introduced(Prepared.open(folder))
    if damage:
        say(f"the prepared data in {folder} is damaged: {damage}")
    if out:
        claim(folder, "prepared")
    else:
        remove_abandoned_steps(folder.parent)
    say(f"preparing {source.name}")
    for name, files in source.tables.items():
        more = f" and {len(files) - 6:,} more" if len(files) > 6 else ""
        table = "interactions" if name == "reviews" else name
        say(f"  {table} from {', '.join(file.name for file in files[:6])}{more}")
    try:
        with steps_towards(folder, source.key, executor or ThisProcess()) as steps:
            staged = None if is_prepared(source, folder) else _build(source, steps)
            if staged and not is_prepared(source, folder):
                if damage and not out:
                    folder.delete()  # all in the cache is ours, and its manifest may be what is damaged
                steps.publish(staged, folder)
    except (DistRecError, OSError):
        # Without a lock, commands that prepare one source share their steps. The first to end clears them.
        if not is_prepared(source, folder):
            raise
        remove_finished_steps(folder, source.key)
    prepared = Prepared.open(folder)
    say(_summary(prepared))
    return _introduced(prepared)


def _introduced(prepared: Prepared) -> Prepared:
    """Say which header served as what, with the warnings and some rows as they were read."""
    for note in prepared.manifest["notes"]:
        say(note)
    if prepared.kind == "reviews" and prepared.manifest["headers"]:
        say(summary.sample_rows(prepared))
    return prepared


def _defaults() -> dict[str, Any]:
    """The options as prepared data records them, if none is set and the ratings are out of five."""
    return asdict(DataOptions(positive_above=FIVE_STAR_THRESHOLD))


def is_prepared(source: Source, folder: Location) -> bool:
    return not _damage(source, folder) and _has_key(source, folder)


def _has_key(source: Source, folder: Location) -> bool:
    return holds(folder, "prepared") and Prepared.open(folder).manifest["key"] == source.key


def _damage(source: Source, folder: Location) -> str | None:
    """What is wrong with the data that was prepared from `source` in `folder`, if there is any."""
    try:
        if _has_key(source, folder):
            return find_damage(folder, Prepared.open(folder).manifest)
    except (DistRecError, KeyError, TypeError) as error:
        if isinstance(error, Interrupted) or folder != source.cached:
            raise
        return "its manifest cannot be read"
    if folder == source.cached and folder.children() and not (folder / UNFINISHED).exists():
        return "its manifest is missing"
    return None


def _build(source: Source, steps: Steps) -> Location:
    # Imported only now: finding data in the cache needs neither DuckDB nor SciPy.
    from dist_rec.data.articles.prepare.shards import write_articles
    from dist_rec.data.catalogue.prepare.entries import with_catalogue
    from dist_rec.data.catalogue.prepare.sentences import with_catalogue_sentences
    from dist_rec.data.interactions.prepare.shards import write_reviews
    from dist_rec.data.profiles.prepare import with_profiles

    staging, write = Staging(steps.folder, source.options, sentence_cache()), write_articles
    if source.kind == "reviews":
        write = write_reviews
    tables = source.tables or _demo_tables(source, steps.folder / "demo")
    catalogue = source.catalogue or tables.get("articles") or tables.get("items", [])
    body = write(steps, staging, tables)
    # The catalogue's dates follow the log's.
    staging = replace(staging, options=replace(staging.options, date_format=body["options"]["date_format"]))
    body["notes"] = body["notes"] + heavy_losses(body["report"])
    body = with_catalogue(steps, staging, source.kind, catalogue, body)
    if source.kind == "reviews":
        body = with_catalogue_sentences(steps, staging, body)
        body = with_profiles(steps, staging, source.profiles, body)
    return finish_folder(staging, {"kind": source.kind, "source": source.name, "key": source.key} | body)


def finish_folder(staging: Staging, body: dict[str, Any]) -> Location:
    """Write the manifest of the staged folder. `body` has the `digests` of its shards."""
    # A name for the content, whatever its source was called. Runs use it to know their data again.
    whole = [(staging.result / f"{name}.parquet").digest() for name in ("items", "vocabulary")]
    content = digest(whole + body.pop("digests"))
    write_manifest(
        staging.result, "prepared", body | {"recipe": RECIPE, "fingerprint": new_fingerprint(content)}
    )
    return staging.result


def _demo_tables(source: Source, folder: Location) -> dict[str, list[Location]]:
    if source.name == "demo_shop":
        tables = {"reviews": shop_events(), "items": shop_catalogue()}
    else:
        tables = demo_articles() if source.kind == "articles" else {"reviews": demo_reviews()}
    for name, table in tables.items():
        (folder / f"{name}.parquet").write_table(table)
    return {name: [folder / f"{name}.parquet"] for name in tables}


def _summary(prepared: Prepared) -> str:
    """What was kept and dropped."""
    if prepared.kind == "reviews":
        return "\n".join(summary.counts(prepared))
    report: dict[str, Any] = prepared.manifest["report"]
    return aligned([(f"  {label}", f"{count:>11,}") for label, count in report.items() if count])


def _checked(prepared: Prepared, options: DataOptions) -> Prepared:
    if (encoder := prepared.options["encoder"]) and options.encoder == split_pin(encoder)[0]:
        options = replace(options, encoder=encoder)
    defaults, used = _defaults(), prepared.options
    met = {("split_by", prepared.split_method)}
    if prepared.split_method in ("random", "column", None):
        met.add(("split_by", "paper"))
    for key, value in asdict(options).items():
        if value not in (None, defaults[key], used.get(key)) and (key, str(value)) not in met:
            raise DistRecError(
                f"{prepared.folder} was prepared with {key}={used.get(key)}; "
                f"for {key}={value}, give the raw data instead"
            )
    return prepared
