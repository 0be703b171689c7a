import gc
import os
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dist_rec.commands.main import main
from dist_rec.config import composition
from dist_rec.data.demo.reviews_and_articles import demo_articles, demo_reviews
from dist_rec.storage.storage import Location
from tests import quick_hydra
from tests.helpers import SMALL_POLAR, SMALL_RANK, SMALL_TAFA, free_port, run

SHARED = Path(__file__).parents[2] / "shared"


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group: registered here too, for machines without pytest-xdist")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files with GPU tests, since a GPU machine may lack what the others need."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not re.search(r"mark\.gpu|\bcounting\b", collection_path.read_text(encoding="utf-8")) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # Under `-n 2` a file stays in one process, with its fixtures. Only one process starts Ray.
        item.add_marker(pytest.mark.xdist_group("ray" if item.get_closest_marker("ray") else item.path.stem))
        if "counting" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_collection_finish():
    composition.compose = quick_hydra.compose
    gc.freeze()  # or each full collection would walk all that torch and Ray have imported


@pytest.fixture(scope="session", autouse=True)
def storage(tmp_path_factory):
    """Caches and unnamed runs stay out of the user's own folder, and no test joins their cluster."""
    folder = tmp_path_factory.mktemp("storage")
    os.environ["DIST_REC_STORAGE"] = str(folder)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - at Ray's 15, any other test would starve them
    torch.set_num_threads(1)
    return folder


@pytest.fixture(autouse=True)
def one_thread():
    """These models are too small to gain from threads, and equal bits need equal thread counts."""
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("the real data sets in ../shared/data are absent")
    return SHARED


@pytest.fixture(scope="session")
def counting():
    """`with counting() as counts:` counts what the block asks of the pretend GPU. It implies the `gpu` mark.

    `counts.copies_to_device` and `.bytes_to_device` are numbers. `.syncs` (by source line), `.collectives`
    and `.ops` are Counters. Give `str(counts)` as an assertion's message: it names the line of each sync.
    """
    return pytest.importorskip("pretend_gpu", reason="only ../shared/bin/pretend-gpu counts").counting


@pytest.fixture(scope="session")
def reviews_file(tmp_path_factory):
    """Generated reviews with a split column, a user without text and one without a positive."""
    rows = demo_reviews(users=150, albums_per_genre=12).to_pylist()
    for number, row in enumerate(rows):
        row["split"] = {3: "valid", 7: "test"}.get(number % 8, "train")
        if row["user_id"] == "listener-0001":
            row["text"] = None
        if row["user_id"] == "listener-0002":
            row["rating"] = 1
    path = tmp_path_factory.mktemp("reviews") / "reviews.parquet"
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.fixture(scope="session")
def prepared(reviews_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    run("prepare", f"data={reviews_file}", f"out={folder}", "vector_dim=8", "shard_rows=700")
    return folder


@pytest.fixture(scope="session")
def catalogued(reviews_file, tmp_path_factory):
    """`prepared` with a catalogue, in which four albums have no rows."""
    folder = tmp_path_factory.mktemp("catalogued")
    ids = sorted(set(pq.read_table(reviews_file)["item_id"].to_pylist())) + [f"jazz-9{n}" for n in range(4)]
    albums = {"item_id": ids, "genre": [id_.split("-")[0] for id_ in ids], "year": range(len(ids))}
    pq.write_table(pa.table(albums), folder / "albums.parquet")
    words = f"data={reviews_file}", f"items={folder}/albums.parquet", "vectors=none", "shard_rows=700"
    run("prepare", *words, f"out={folder}/prepared")
    return folder / "prepared"


@pytest.fixture(scope="session")
def trained(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run("train", "tafa", f"data={prepared}", f"out={folder}", "epochs=12", *SMALL_TAFA)
    return folder


@pytest.fixture(scope="session")
def ranker(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranker")
    run("train", "tafa_rank", f"data={prepared}", f"out={folder}", "epochs=8", *SMALL_RANK)
    return folder


@contextmanager
def serving(words, ready):
    """Run `python -m WORDS`. The block starts once the server has answered the request `ready`."""
    server = subprocess.Popen(
        [sys.executable, "-m", *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    try:
        while True:
            try:
                direct.open(ready).close()
                break
            except OSError:
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def bucket():
    """The URL of a bucket on an S3 server that runs on loopback."""
    pytest.importorskip("moto")
    port = str(free_port())
    endpoint = f"http://127.0.0.1:{port}"
    settings = {
        "ENDPOINT_URL": endpoint,
        "ACCESS_KEY_ID": "a",
        "SECRET_ACCESS_KEY": "b",
        "REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
    }
    create_bucket = urllib.request.Request(f"{endpoint}/bucket", method="PUT")
    with (
        serving(["moto.server", "-H", "127.0.0.1", "-p", port], create_bucket),
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        yield "s3://bucket"


@pytest.fixture(scope="session")
def gcs_bucket():
    """The URL of a bucket on a stand-in for GCS that runs on loopback."""
    pytest.importorskip("gcp_storage_emulator")
    port = str(free_port())
    endpoint = f"http://127.0.0.1:{port}"
    options = ["--host", "127.0.0.1", "--port", port, "--in-memory", "--quiet", "--default-bucket", "bucket"]
    with (
        serving(["tests.gcs_server", "start", *options], endpoint),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        yield "gs://bucket"


@pytest.fixture(params=["local", "s3", "gcs"])
def store(request, tmp_path_factory):
    """The `Location` of a new folder, on each kind of storage in turn."""
    folder = tmp_path_factory.mktemp("store")
    if request.param == "local":
        return Location.of(folder)
    root = request.getfixturevalue("bucket" if request.param == "s3" else "gcs_bucket")
    return Location.of(f"{root}/{folder.name}")


@pytest.fixture(scope="session")
def article_folder(tmp_path_factory):
    """Generated articles, one of them empty and one all unknown words, with judged lists and feedback."""
    folder, tables = tmp_path_factory.mktemp("articles"), demo_articles(articles=180)
    articles, judged = tables["articles"].to_pylist(), tables["train"].to_pylist()
    ids = [row["article_id"] for row in articles]
    articles += [{"article_id": "empty"}, {"article_id": "unknown", "title": "zyx wvu"}]
    for split, rows in ("valid", judged[:60]), ("test", judged[60:150]):
        others = [
            {**row, "article_id": other, "label": 0}
            for row in rows[::3]
            for other in [
                "empty",
                "unknown",
                *(ids[(ids.index(row["query_id"]) + step) % 180] for step in range(1, 8)),
            ]
        ]
        tables[split] = pa.Table.from_pylist(rows + others)
    tables |= {"articles": pa.Table.from_pylist(articles), "train": pa.Table.from_pylist(judged[150:])}
    for name, table in tables.items():
        pq.write_table(table, folder / f"{name}.parquet")
    return folder


@pytest.fixture(scope="session")
def prepared_articles(article_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared_articles")
    run("prepare", f"data={article_folder}", f"out={folder}", "vector_dim=16", "shard_rows=100")
    return folder


@pytest.fixture(scope="session")
def trained_polar(prepared_articles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained_polar")
    run("train", "polar", f"data={prepared_articles}", f"out={folder}", *SMALL_POLAR)
    return folder


@pytest.fixture(scope="session")
def trained_hybrid(prepared_articles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained_hybrid")
    words = "model.dim=16", "model.negatives=16", "batch_size=40"
    run("train", "polar_hybrid", f"data={prepared_articles}", f"out={folder}", *SMALL_POLAR, *words)
    return folder


@pytest.fixture(scope="session")
def word_encoder(article_folder, reviews_file, tmp_path_factory):
    """A real sentence-transformers model, made here: the mean of random word vectors."""
    library = pytest.importorskip("sentence_transformers")
    tokenizers = pytest.importorskip("tokenizers")
    rows = pq.read_table(article_folder / "articles.parquet").to_pylist()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="?"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        tokenizers.normalizers.Lowercase(),
        tokenizers.pre_tokenizers.Whitespace(),
    )
    texts = [row["abstract"] for row in rows] + pq.read_table(reviews_file)["text"].to_pylist()
    tokenizer.train_from_iterator(
        filter(None, texts), tokenizers.trainers.WordLevelTrainer(special_tokens=["?"])
    )
    torch.manual_seed(0)
    layer = library.sentence_transformer.modules.StaticEmbedding(tokenizer, embedding_dim=256)
    folder = tmp_path_factory.mktemp("encoder")
    library.SentenceTransformer(modules=[layer], device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="session")
def mlflow_store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def experiment(mlflow_store, tmp_path, monkeypatch):
    """An MLflow experiment's `name`, with a `client` and a function that lists its `runs`."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_store)
    client, name = pytest.importorskip("mlflow").MlflowClient(), tmp_path.name
    return SimpleNamespace(
        name=name,
        client=client,
        runs=lambda: client.search_runs([client.get_experiment_by_name(name).experiment_id]),
    )


@pytest.fixture
def refused(capsys):
    """Run a command that must fail, and return its one line."""

    def call(*words):
        capsys.readouterr()
        assert main([str(word) for word in words]) == 1
        lines = capsys.readouterr().err.splitlines()
        assert [line for line in lines if line.startswith("error: ")] == lines[-1:]
        return lines[-1]

    return call
