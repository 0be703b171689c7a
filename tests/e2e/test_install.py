"""The package as users install it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, exported_lists, free_port, write_csv
from tests.serving import client_of, eventually


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_trains_updates_reports_and_serves(source, prepared, tmp_path):
    """A git URL installs the last commit. The dependencies are this environment's."""
    pip, offline = (
        [sys.executable, "-m", "pip", "--quiet"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", site := tmp_path / "site", package], check=True)
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    write_csv(tmp_path / "new.csv", [{"user_id": "newcomer", "item_id": "jazz-01", "rating": 5}])
    program = f"""
import dist_rec
from dist_rec.commands.main import main
assert not main(["train", "autorec", "data={prepared}", "out=run", "epochs=1", "model.dim=4", "device=cpu"])
assert not main(["update", "run=run", "data=new.csv", "force=true"])
assert not main(["export", "run=run", "out=top.parquet"])
assert not main(["report", "run=run"])
print(dist_rec.__file__)
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True, **installed)
    assert Path(said.splitlines()[-1]).is_relative_to(site)
    lists = exported_lists(tmp_path / "top.parquet")
    assert len(lists) == 151 and "Is it good?" in (tmp_path / "report.html").read_text()

    command = [site / "bin/dist-rec", "serve", "run=run", f"port={(port := free_port())}"]
    with subprocess.Popen(command, **installed) as server, client_of(port) as client:
        try:
            assert "<title>dist_rec</title>" in eventually(lambda: client.get("/").text)
            served = client.post("/v1/recommend", json={"user_id": "newcomer", "k": 3}).json()
            assert [entry["item_id"] for entry in served["items"]] == lists["newcomer"][:3]
        finally:
            server.terminate()
