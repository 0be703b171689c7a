"""`ray job submit` against a real cluster."""

import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from dist_rec import load
from dist_rec.storage.storage import Location
from tests import taproom
from tests.helpers import ROOT, SMALL_NEXT, SMALL_TAFA, exported_lists, free_port, run, write_csv

RAY = str(Path(sys.executable).with_name("ray"))


# In a process of its own, since Ray reads its authentication settings once. A line on stdin kills a node.
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster

noticing = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
dashboard = {"include_dashboard": True, "dashboard_port": int(sys.argv[1])}
cluster = Cluster(True, head_node_args={"num_cpus": 0, "_system_config": noticing, **dashboard})
# If the nodes shared a folder, losing one would take the driver's working directory with it.
workers = [cluster.add_node(num_cpus=1, temp_dir=f"{os.environ['RAY_TMPDIR']}/{n}") for n in range(2)]
print("up", flush=True)
for _ in sys.stdin:
    cluster.remove_node(workers.pop(), allow_graceful=False)
    print("killed", flush=True)
cluster.shutdown()
"""


@dataclass
class Jobs:
    cluster: subprocess.Popen
    submit_command: list[str]
    env: dict[str, str]
    storage: Location

    def submit(self, verb, *words, on_line=lambda line: None):
        """Run a job to its end, and return its log."""
        return self.run([*self.submit_command, "--", "python", "-m", f"dist_rec.{verb}", *words], on_line)

    def run(self, job, on_line=lambda line: None):
        log = ""
        with subprocess.Popen(job, env=self.env, stdout=PIPE, stderr=STDOUT, text=True) as client:
            limit = threading.Timer(1200, client.kill)
            limit.start()
            try:
                for line in client.stdout:
                    log += line
                    on_line(line)
            finally:
                limit.cancel()
        assert client.returncode == 0, log
        return log

    def kill_a_node(self):
        print(file=self.cluster.stdin, flush=True)
        assert "killed\n" in self.cluster.stdout


@pytest.fixture(scope="module")
def jobs(gcs_bucket, tmp_path_factory):
    """A head without CPUs and two worker nodes, with token authentication and storage on GCS."""
    pytest.importorskip("ray")
    project, port, storage = tmp_path_factory.mktemp("project"), free_port(), f"{gcs_bucket}/jobs"
    (project / "notes.txt").write_text("uploaded")
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short: Ray's socket paths live under it
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}",
            "DIST_REC_STORAGE": storage,
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        start = [sys.executable, "-c", CLUSTER, str(port)]
        submit = [RAY, "job", "submit", f"--working-dir={project}"]
        with subprocess.Popen(start, env=env, stdin=PIPE, stdout=PIPE, text=True) as cluster:
            assert "up\n" in cluster.stdout
            yield Jobs(cluster, submit, env, Location.of(storage))
            cluster.communicate(timeout=120)


# Each script, with the words that make it brief and spare it a download, and what its tables must name.
BRIEF = "epochs=1", "vectors=corpus"
BRIEF_TABLE = *BRIEF, "trials=1", "seeds=1"
PAPER_JOBS = {
    "tafa_tables": (["demo", *BRIEF_TABLE], "autorec cdae cml vaecf wrmf tarmf gate tafa"),
    "tafa_ablation": (
        ["demo", *BRIEF_TABLE],
        "tafa_base tafa_base_nce tafa_base_review tafa_base_nce_review tafa",
    ),
    "tafa_fusion_sweep": (["demo", *BRIEF], "model.fusion_dim"),
    "polar_tables": (
        ["demo_articles", *BRIEF_TABLE],
        "tfidf doc2vec wmd mvlstm duet drmm matchpyramid polar",
    ),
    "polar_sweeps": (["demo_articles", *BRIEF], "model.alpha model.beta"),
}


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize("script", PAPER_JOBS)
def test_a_papers_job_runs_to_its_end_on_the_demo_data(jobs, script):
    words, names = PAPER_JOBS[script]
    log = jobs.run([ROOT / "jobs" / f"{script}.sh", *words])
    folders = [Location.of(uri) for uri in re.findall(r"^results: (.+)$", log, re.MULTILINE)]
    table = "leaderboard.csv" if "sweep" in script else "results.csv"
    cells = re.split(r"[,\s]", "".join((folder / table).read_bytes().decode() for folder in folders))
    assert set(names.split()) <= set(cells) and "failed" not in log


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize(
    ("paper", "data", "drawn"),
    [
        ("tafa", "demo", "tafa.model.fusion_dim ablation popularity same_group"),
        ("polar", "demo_articles", "polar_loc.model.alpha polar_glo.model.beta loc_glo"),
    ],
)
def test_one_job_reproduces_a_paper(jobs, paper, data, drawn):
    jobs.run([ROOT / "jobs/reproduce.sh", paper, f"data={data}", *BRIEF_TABLE, f"out=paper-{paper}"])
    page = (jobs.storage / f"paper-{paper}/paper.json").read_json()
    figures = {figure["key"]: figure for figure in page["figures"]}
    assert set(drawn.split()) <= figures.keys() and not page["missing"]
    assert "untested" not in [row[-1] for row in figures["claims"]["rows"]]


@pytest.mark.ray
@pytest.mark.slow
def test_an_update_job_adds_rows_on_two_workers_in_the_store(jobs, tmp_path):
    log = sorted(taproom.log(300), key=lambda row: row["timestamp"])
    out = jobs.storage / "live"
    words = *SMALL_NEXT, "model.negatives=40", "epochs=1", "refit=true", f"out={out}"
    run("train", "tafa_next", f"data={write_csv(tmp_path / 'old.csv', log[:-60])}", *words)
    new = write_csv(tmp_path / "new.csv", [*log[-60:], log[-1] | {"user_id": "newcomer"}])
    Location.of(new).copy_to(jobs.storage / "new.csv")

    said = jobs.submit("update", "run=live", f"data={jobs.storage / 'new.csv'}", "workers=2")
    assert "counting all rows again" not in said
    assert [record["new_rows"] for record in (out / "updates.json").read_json()] == [61]
    listed = load(out.uri).recommend("newcomer", 5).table["item_id"].to_pylist()
    assert len(listed) == 5 and log[-1]["item_id"] not in listed
    assert not [name for name in out.listing() if "scratch" in name]


@pytest.mark.ray
def test_a_tune_job_outlives_a_node_and_its_results_outlive_it(jobs, tmp_path):
    pytest.importorskip("faiss")

    def kill_a_node(line):
        if line.startswith("2 trials to run, 2 at a time"):
            jobs.kill_a_node()

    log = jobs.submit("tune", "tafa", "trials=2", "epochs=2", *SMALL_TAFA, on_line=kill_a_node)
    assert "\n2 trials to run, 2 at a time" in log and "\n[2/2]" in log
    name = re.search(rf"^results: {jobs.storage}/(.+)$", log, re.MULTILINE)[1]
    assert (jobs.storage / name / "metrics.json").read_json()["epochs_run"] == 2

    # This job has no --working-dir, so it runs in a folder on the head's own disk.
    words = f"run={name}", "index=faiss", "out=lists/top.parquet", "k=3"
    assert "FAISS" in jobs.run([RAY, "job", "submit", "--", "python", "-m", "dist_rec.export", *words])
    (jobs.storage / "lists" / "top.parquet").copy_to(Location.of(tmp_path / "top.parquet"))
    assert len(exported_lists(tmp_path / "top.parquet")) == 600


@pytest.mark.ray
@pytest.mark.slow
def test_a_tune_job_searches_polars_alpha_and_beta(jobs, prepared_articles):
    jobs.submit("tune", "polar", f"data={prepared_articles}", "trials=2", "epochs=1", "out=polar")
    out = jobs.storage / "polar"
    assert b"model.alpha,model.beta" in (out / "leaderboard.csv").read_bytes()
    assert (out / "metrics.json").read_json()["test"]["one_shot_ndcg@3"]["mean"] > 0.4
