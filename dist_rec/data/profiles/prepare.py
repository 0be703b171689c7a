"""A step of `prepare` and of an update: `profiles=FILE` to `profiles.parquet`, by the catalogue's code."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import one_chunk
from dist_rec.data.catalogue.prepare.changes import with_entries
from dist_rec.data.catalogue.prepare.entries import as_entries, spelled_as, typed_entries
from dist_rec.data.catalogue.prepare.entry_files import EntryFiles
from dist_rec.data.catalogue.prepare.id_column import check_ids
from dist_rec.data.catalogue.table import KIND, Catalogue, plain_name
from dist_rec.data.interactions.erasures import Erasures
from dist_rec.data.interactions.segments import open_users
from dist_rec.data.known_ids import spelling_keys
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.profiles.cohorts import FEWEST_USERS, WITHOUT_ROWS, Cohorts
from dist_rec.data.read.headers import listed
from dist_rec.data.read.workspace import Workspace, workspace
from dist_rec.storage.schemas import PreparedManifest
from dist_rec.storage.steps import Resources, Steps
from dist_rec.storage.storage import Location

_WITH_PROFILE = "users with a profile"  # in the report
# Many users share a first name or a street, and a phone number may pass for a quantity.
_PERSONAL = re.compile(
    r"(user|customer|member|contact|billing|shipping|home|work)?"
    r"((first|last|middle|full|given|family|sur|fore|nick|display)?name|e?mail(address)?|login|password(hash)?"
    r"|(tele|cell|mobile)?phone|tel|fax|(street|ip)?address(line)?|street|ip|ssn|passport|iban|(credit)?card)"
    r"(number|no)?\d?"
)
# Notes are stored with the data, and this cell is of a column that must not be.
_QUOTED_CELL = re.compile(r", since it holds .*(?=; if it is)", re.DOTALL)


def with_profiles(
    steps: Steps,
    staging: Staging,
    files: Sequence[Location],
    body: dict[str, Any],
    erased: Erasures = Erasures(),  # noqa: B008 - it is frozen
    force: bool = False,
) -> dict[str, Any]:
    """Add the earlier profiles and those of `files` to a staged folder, and to its manifest's `body`.

    With `force`, files that look wrong or useless are taken anyway.
    """
    if not (files or (staging.earlier and "profiles" in staging.earlier.manifest)):
        return body
    written = None if files else steps.once("keeping the profiles", partial(_share, staging, body))
    written = written or steps.once(
        "reading the profiles", partial(_write, staging, files, body, erased, force)
    )
    return body | {
        "profiles": written["kinds"],
        "notes": body["notes"] + written["notes"],
        "report": body["report"] | written["report"],
        "digests": [*body["digests"], written["digest"]],
    }


def _share(staging: Staging, body: dict[str, Any], resources: Resources) -> dict[str, Any] | None:
    """The earlier file stays, unless someone is erased or a new user's profile spells their id otherwise."""
    earlier = staging.earlier
    assert earlier
    known = earlier.sizes.all_users
    if body["erasures_met"] != earlier.manifest.get("erasures_met") or body["sizes"]["all_users"] < known:
        return None
    users = open_users(staging.result, cast(PreparedManifest, body))
    new = one_chunk(users.select(np.arange(known, users.rows), ["user_id"])[0]).cast(pa.string())
    ids = one_chunk(earlier.table("profiles", ["user_id"])[0])
    unlisted = new.filter(pc.invert(pc.is_in(new, ids.filter(pc.is_in(ids, new)))))
    both = earlier.manifest["report"].get(_WITH_PROFILE, 0) + len(new) - len(unlisted)
    if len(unlisted) and both < len(ids) and pc.is_in(spelling_keys(ids), spelling_keys(unlisted)).true_count:
        return None
    (earlier.folder / "profiles.parquet").share_to(file := staging.result / "profiles.parquet")
    report = {_WITH_PROFILE: both, WITHOUT_ROWS: len(ids) - both}
    return {"kinds": earlier.manifest["profiles"], "notes": [], "report": report, "digest": file.digest()}


def _write(
    staging: Staging,
    files: Sequence[Location],
    body: dict[str, Any],
    erased: Erasures,
    force: bool,
    resources: Resources,
) -> dict[str, Any]:
    earlier = staging.earlier
    profiles = earlier.profiles() if earlier and "profiles" in earlier.manifest else None
    users = open_users(staging.result, cast(PreparedManifest, body)).read(["user_id"])
    with_rows = one_chunk(pa.concat_tables(users)[0]).cast(pa.string())
    file = staging.result / "profiles.parquet"
    if profiles is not None:  # a user's first rows may spell their id otherwise than their profile did
        profiles = Catalogue(spelled_as(with_rows, _without(erased, profiles.table), file, []))
    notes: list[str] = []
    report: dict[str, int] = {}
    if files:
        warnings: list[str] = []
        known = with_rows if profiles is None else pa.concat_arrays([with_rows, profiles.ids]).unique()
        with workspace(resources.threads) as work:
            cells = EntryFiles(
                work, files, staging.options, body["headers"], "user_id", known, profiles
            ).read()
            # This comes first, or an id that is gone could pass for a spelling of somebody else's.
            cells = _without(erased, cells)
            entries, report = as_entries(work, cells, files[0], known, warnings)
            if profiles is None:
                joined = [] if force else check_ids(files[0], entries, with_rows, staging.options)
                profiles = _first_profiles(work, entries, staging.options, warnings)
                notes = _described(files[0], profiles, force) + joined
            else:
                profiles = _changed_profiles(work, profiles, entries, staging.options, warnings)
        notes += [f"warning: {_QUOTED_CELL.sub('', warning)}" for warning in warnings]
    assert profiles is not None
    file.write_table(profiles.table.sort_by("user_id").combine_chunks())
    both = pc.is_in(with_rows, profiles.ids).true_count
    report[_WITH_PROFILE] = both
    report[WITHOUT_ROWS] = len(profiles) - both
    return {"kinds": profiles.kinds, "notes": notes, "report": report, "digest": file.digest()}


def _without(erased: Erasures, table: pa.Table) -> pa.Table:
    return table.filter(pc.invert(pc.is_in(table[0], erased.among("users", table[0]).cast(table[0].type))))


def _first_profiles(
    work: Workspace, entries: pa.Table, options: DataOptions, warnings: list[str]
) -> Catalogue:
    """A column that identifies people stays only as an empty one of text, so files may go on having it."""
    ids = one_chunk(entries[0]).cast(pa.string())
    headers = entries.column_names[1:]
    personal = [header for header in headers if _PERSONAL.fullmatch(plain_name(header))]
    typed = Catalogue(typed_entries(work, entries.drop_columns(personal), ids, options, warnings)[0])
    table = typed.table.select([0])
    for header in headers:
        if header in personal or (header in typed.kinds and _identifies(typed, header)):
            field = pa.field(header, pa.large_string(), metadata={KIND: "text"})
            table = table.append_column(field, pa.nulls(len(ids), field.type))
        elif header in typed.kinds:
            table = table.append_column(typed.table.field(header), typed.column(header))
    return Catalogue(table)


def _identifies(profiles: Catalogue, name: str) -> bool:
    """Whether most of a column's values are one user's each. Numbers and dates are binned instead."""
    if profiles.kinds[name] not in ("category", "list"):
        return profiles.kinds[name] == "text"
    groups, distinct = profiles.groups(name)
    return 2 * len(distinct) > len(groups.values)


def _changed_profiles(
    work: Workspace, profiles: Catalogue, entries: pa.Table, options: DataOptions, warnings: list[str]
) -> Catalogue:
    personal = {plain_name(name) for name in profiles.named("text")}
    entries = entries.drop_columns(
        [name for name in entries.column_names[1:] if plain_name(name) in personal]
    )
    given = one_chunk(entries[0]).cast(pa.string())
    new_ids = given.filter(pc.invert(pc.is_in(given, profiles.ids)))
    return with_entries(work, profiles, new_ids, entries, options, warnings)


def _described(file: Location, profiles: Catalogue, force: bool) -> list[str]:
    shared = Cohorts.of(profiles)[0].table["column"].to_pylist()
    if not (shared or force):
        raise DistRecError(
            f"{file} has no column that groups its {len(profiles):,} users, as a country or an age would: "
            f"at least {FEWEST_USERS} users must share a value, in a column that does not identify people"
        )
    kept = {name: kind for name, kind in profiles.kinds.items() if kind != "text"}
    columns = ", ".join(f"{name} ({kind}, {shared.count(name):,} cohorts)" for name, kind in kept.items())
    notes = [f"profiles: {columns}"]
    if personal := profiles.named("text"):
        notes.append(f"profiles: not stored, as their values may identify people: {listed(personal)}")
    return notes
