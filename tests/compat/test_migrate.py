"""storage/migrate alone knows what earlier releases stored, and the rest sees today's format."""

import re
import shutil
from dataclasses import fields

import pytest

from dist_rec.config import DataOptions
from dist_rec.data.prepared import Prepared
from dist_rec.models.bundle import Bundle
from dist_rec.storage.manifest import output_kind, read_manifest
from dist_rec.storage.migrate.settings import upgrade_data_options
from dist_rec.storage.schemas import DataSummary, PreparedManifest, RunManifest, VersionManifest
from dist_rec.storage.storage import Location
from dist_rec.storage.versions import Base, copy_version, current_version, publish
from tests.helpers import FIXTURES, ROOT

PAST = re.compile(
    r"[Ff]ormat[ _-]?\d|([Ee]arlier|older|first|last|previous) releases?\b|f729663|20020e2"
    r"""|\bVERSIONS\b|manifest(\[|\.get\()["']version["']"""
)
SCHEMAS = {"prepared": PreparedManifest, "model": VersionManifest, "run": RunManifest}


def source_lines():
    for path in (ROOT / "dist_rec").rglob("*.py"):
        if "migrate" not in path.relative_to(ROOT).parts:
            for line in path.read_text().splitlines():
                yield str(path.relative_to(ROOT / "dist_rec")), line


def test_no_other_module_names_a_format_or_a_release():
    # manifest.py writes today's number, and refuses a higher one.
    found = [
        (name, line) for name, line in source_lines() if PAST.search(line) and name != "storage/manifest.py"
    ]
    assert found == []


def test_no_other_module_asks_whether_a_manifest_has_a_key_that_all_have():
    keys = "|".join(set().union(*(schema.__required_keys__ for schema in SCHEMAS.values())))
    manifest = r"""(manifest(\["data"\])?|\.data)"""
    asking = re.compile(rf"""{manifest}\.get\("({keys})"|"({keys})" (not )?in [\w.]*{manifest}""")
    assert [(name, line) for name, line in source_lines() if asking.search(line)] == []


def assert_fits(manifest, schema):
    assert schema.__required_keys__ <= manifest.keys() <= {*schema.__annotations__, "format", "version"}


def assert_manifests_fit(root):
    for file in root.rglob("_manifest.json"):
        folder = Location.of(file.parent)
        kind = output_kind(folder)
        if kind in SCHEMAS and "current" not in (manifest := read_manifest(folder, kind)):
            assert_fits(manifest, SCHEMAS[kind])
            if kind == "model":
                assert_fits(manifest["data"], DataSummary)
                assert manifest["data"]["options"].keys() == {entry.name for entry in fields(DataOptions)}


def test_every_stored_manifest_opens_with_the_keys_of_its_type():
    assert_manifests_fit(FIXTURES)


def test_what_is_written_today_has_the_keys_of_its_type(ranker, trained_hybrid):
    assert_manifests_fit(ranker)
    assert_manifests_fit(trained_hybrid)


@pytest.mark.parametrize(("table", "columns"), [("items", ["all_weight"]), ("users", ["weights", "user"])])
def test_a_table_of_format_1_has_todays_columns(table, columns):
    def read(version, columns):
        data = Prepared.open(Location.of(FIXTURES / version / "reviews"))
        return data.table(table, columns) if table == "items" else next(data.shards(table).read(columns))

    today = read("v2", None)
    assert read("v1", None).select(today.column_names).schema == today.schema
    assert read("v1", columns).equals(read("v2", columns))


def test_a_model_of_format_1_keeps_its_popular_list_and_the_metrics_of_its_run():
    bundle = Bundle.open(Location.of(FIXTURES / "v1/tafa"))
    assert bundle.popular_by() == ["train_positives"]
    assert bundle.metrics["test"]["ndcg"]["mean"] > 0


def test_a_stored_split_by_latest_is_auto():
    assert upgrade_data_options({"split_by": "latest"})["split_by"] == "auto"


def test_a_version_that_is_saved_over_leaves_none_of_its_files_outside_the_versions(tmp_path):
    [stored] = (FIXTURES / "v2/sasrec/model/versions").iterdir()
    model = Location.of(shutil.copytree(stored, tmp_path / "shipped"))
    version = current_version(model)
    draft = model / "versions" / Base.of(model).name
    copy_version(version, draft)
    publish(model, draft, version.manifest)
    assert [entry.name for entry in model.children()] == ["_manifest.json", "versions"]
