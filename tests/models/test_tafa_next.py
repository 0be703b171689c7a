"""What `tafa_next` serves, on a generated log."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from dist_rec import fit, load
from dist_rec.data.catalogue.similarity import learned_features
from dist_rec.data.demo.reviews_and_articles import GENRES
from tests import taproom
from tests.helpers import SMALL_NEXT, metrics, run, task_for, write_csv
from tests.taproom import DAY, DAYS, beer

NOW = 1.7e9 + DAYS * DAY
USERS = [f"u{number}" for number in range(60)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return taproom.write(tmp_path_factory.mktemp("taproom"))


@pytest.fixture(scope="module")
def deployed(files, tmp_path_factory):
    """From one command."""
    out = tmp_path_factory.mktemp("deployed")
    run("train", "tafa_next", *files, *SMALL_NEXT, "epochs=8", f"out={out}")
    return out


@pytest.fixture(scope="module")
def model(deployed):
    return load(deployed)


def listed(results):
    return results.table["item_id"].to_pylist()


def share(style, items):
    return np.mean([item.startswith(style) for item in items])


def visit(items, rating=5):
    return [{"item_id": item, "rating": rating, "timestamp": NOW + n} for n, item in enumerate(items)]


def test_one_command_validates_on_the_latest_rows_and_serves_from_all(deployed, files, tmp_path):
    found = metrics(deployed)
    assert found["refitted"] and found["reranker"]["lists"] > 100
    assert found["reranker"]["held_out_loss"]["after"] < found["reranker"]["held_out_loss"]["before"]
    run("train", "recent_popular", *files, f"out={tmp_path}")
    assert metrics(tmp_path)["test"]["ndcg"]["n"] == found["test"]["ndcg"]["n"]
    last = max(taproom.log(), key=lambda row: row["timestamp"])
    assert last["item_id"] not in listed(load(deployed).recommend(last["user_id"], 1000))
    assert load(deployed).metrics["test"]["ndcg"]["mean"] > 1.5 * metrics(tmp_path)["test"]["ndcg"]["mean"]


def test_it_beats_tafa_rank_on_later_rows(deployed, files, tmp_path):
    run("train", "tafa_rank", *files, "split_by=time", "model.dim=16", "epochs=8", f"out={tmp_path}")
    assert metrics(deployed)["test"]["ndcg"]["mean"] > 1.1 * metrics(tmp_path)["test"]["ndcg"]["mean"]


def test_a_dislike_lowers_an_items_neighbours(model):
    stouts = [beer("stout", series, 0) for series in range(3)]
    liked, hated = (listed(model.recommend_new(visit(stouts, rating), 20)) for rating in (5, 0.5))
    assert share("stout", liked) > 0.6 and share("stout", hated) < 0.1


def test_a_niche_basket_brings_its_own_style(model):
    ciders = [beer("cider", series, 0) for series in range(3)]
    assert share("cider", listed(model.recommend_new(visit(ciders), 10))) >= 0.7
    assert share("cider", listed(model.recommend("stranger", 10))) == 0


def test_new_items_reach_the_lists_of_those_who_like_their_style(model):
    rows = taproom.log()
    with_rows = {row["item_id"] for row in rows}
    tastes = {(row["user_id"], row["item_id"].split("-")[0]) for row in rows if row["rating"] > 3}
    found = model.recommend([f"u{number}" for number in range(900)], 10, show="style").to_list()
    new = [(row["user_id"], row["style"]) in tastes for row in found if row["item_id"] not in with_rows]
    assert len(new) > 0.05 * len(found) and np.mean(new) > 0.9


def test_the_last_row_counts_most(model):
    stout, lager = beer("stout", 4, 1), beer("lager", 5, 1)
    following = [beer("stout", 4, 2), beer("lager", 5, 2)]
    for history in visit([stout, lager]), [stout, lager]:
        assert listed(model.recommend_new(history, allow=following)) == following[::-1]
    for history in visit([lager, stout]), [lager, stout]:
        assert listed(model.recommend_new(history, allow=following)) == following


def test_one_click_is_enough_and_a_stray_one_does_not_take_over(model):
    assert share("sour", listed(model.recommend_new([beer("sour", 2, 0)], 10))) >= 0.5
    history = [beer("sour", series, 0) for series in range(6)] + [beer("wheat", 7, 3)]
    assert share("sour", listed(model.recommend_new(history, 10))) >= 0.5


def test_a_score_does_not_depend_on_the_other_candidates_or_users(model):
    together = model.recommend(USERS, 10).to_list()
    for row in together[::97]:
        [alone] = model.recommend(row["user_id"], allow=[row["item_id"]]).to_list()
        assert alone["score"] == pytest.approx(row["score"], abs=1e-4)


def test_an_explanation_gives_what_the_served_score_loses_without_a_row(model):
    history = visit([beer("lager", 1, 0), beer("stout", 2, 0), beer("stout", 4, 1)])
    item = beer("stout", 4, 2)

    def score(rows):
        return model.recommend_new(rows, allow=[item]).table["score"][0].as_py()

    explained = model.explain(history, item)
    assert explained.score == pytest.approx(score(history), abs=1e-4)
    assert explained.drivers[0].item_id == beer("stout", 4, 1)
    for reason in explained.drivers:
        without = score([row for row in history if row["item_id"] != reason.item_id])
        assert reason.effect == pytest.approx(explained.score - without, abs=1e-3)


def test_popularity_adds_its_weight_and_no_more(model, deployed):
    items = [beer("stout", series, 1) for series in range(8)]
    counts = [
        sum(row["item_id"] == item and row["rating"] > 3 for row in taproom.log()) for item in items[:2]
    ]
    low, high = (
        {row["item_id"]: row["score"] for row in found.to_list()}
        for found in (model.recommend_new([beer("sour", 0, 0)], allow=items, popularity=w) for w in (0, 1))
    )
    assert [high[item] - low[item] for item in items[:2]] == pytest.approx(np.log1p(counts), abs=1e-4)


@pytest.mark.parametrize("index", ["auto", "ivf", "hnsw"])
def test_an_export_gives_the_apis_lists_with_any_index(model, deployed, tmp_path, index):
    run(
        "export", f"run={deployed}", "k=5", f"index={index}", "max_per.style=2", f"out={tmp_path}/top.parquet"
    )
    found = pq.read_table(tmp_path / "top.parquet").to_pandas().set_index("user_id")
    # Two new beers of one style tie, so the scores are compared and not the ids.
    expected = model.recommend(USERS, 5, max_per={"style": 2}).table["score"].to_numpy()
    same = np.isclose(found.loc[USERS, "score"], expected, atol=1e-4)
    assert len(found) == 5 * 900 and same.mean() >= (1 if index == "auto" else 0.9)


def test_held_out_rows_reach_no_table_and_no_weight(files, tmp_path):
    """Test rows are given other ratings and times. Only their own score may change."""
    rows = pq.read_table(files[0].removeprefix("data=")).to_pandas().sort_values("timestamp")
    rows["split"] = np.repeat(["train", "valid", "test"], [len(rows) - 2000, 1000, 1000])
    is_test, found = rows["split"] == "test", []
    for name in "plain", "changed":
        rows.to_parquet(tmp_path / f"{name}.parquet", index=False)
        words = f"data={tmp_path / name}.parquet", files[1], *SMALL_NEXT, "epochs=1", "refit=false"
        words += ("positive_above=3",)
        run("train", "tafa_next", *words, f"out={tmp_path / name}")
        found.append(metrics(tmp_path / name))
        rows.loc[is_test, "rating"] = 5.5 - rows.loc[is_test, "rating"] * 2
        rows.loc[is_test, "timestamp"] += 500 * DAY
    assert found[0]["valid"] == found[1]["valid"] and found[0]["reranker"] == found[1]["reranker"]
    assert found[0]["test"] != found[1]["test"]


@pytest.mark.parametrize(
    "switch",
    [
        "times=false",
        "ratings=false catalogue=false",
        "sequence_dim=0 transitions=false cooccurrence=false catalogue_dim=0",
        "times=false catalogue=false cooccurrence=false neighbour_dim=0",
        "rerank=false negatives=30",
    ],
)
def test_parts_can_be_switched_off(files, tmp_path, switch):
    words = [f"model.{word}" for word in switch.split()]
    run("train", "tafa_next", *files, *SMALL_NEXT, *words, "epochs=2", "refit=false", f"out={tmp_path}/run")
    moved = shutil.copytree(tmp_path / "run/model", tmp_path / "moved")
    run("evaluate", f"run={moved}", f"out={tmp_path / 'test.json'}")
    served, live = json.loads((tmp_path / "test.json").read_text())["test"], metrics(tmp_path / "run")["test"]
    assert served["ndcg"] == pytest.approx(live["ndcg"], abs=2e-3) and live["ndcg"]["mean"] > 0.1
    if "times=false" in switch:
        items = [beer("stout", 4, 1), beer("lager", 5, 1)]
        one, other = (load(moved).recommend_new(visit(order)).table for order in (items, items[::-1]))
        assert one["score"].to_numpy() == pytest.approx(other["score"].to_numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("words", "scores_all"),
    [
        ("tafa_rank", False),
        ("tafa_rank model.rerank=true", True),
        ("tafa_rank model.catalogue=true", True),
        ("tafa_next model.catalogue=false model.rerank=false", True),
    ],
)
def test_only_the_plain_preset_leaves_out_the_items_without_rows(catalogued, words, scores_all):
    name, *switches = words.split()
    sizes = task_for(name, catalogued, "model.dim=8", "model.text_dim=4", *switches).model.sizes
    assert (sizes.items_without_rows == 0) == scores_all


def test_bare_pairs_are_enough_however_few(tmp_path):
    pairs = [{"user_id": str(user), "item_id": str((user + n) % 9)} for user in range(12) for n in range(4)]
    model = fit("tafa_next", pairs, out=tmp_path, epochs=2, device="cpu")
    assert sorted(listed(model.recommend("0", 9))) == list("45678")
    assert len(model.recommend_new([{"item_id": "1", "rating": 1}], 3)) == 3


def test_a_sentence_encoder_reads_the_catalogue_of_a_log_without_text(reviews_file, word_encoder, tmp_path):
    rows = pq.read_table(reviews_file).drop_columns("text")
    ids = sorted(set(rows["item_id"].to_pylist()))
    albums = [{"item_id": id_, "title": GENRES[id_.split("-")[0]]} for id_ in ids] + [{"item_id": "blank"}]
    encoder = shutil.copytree(word_encoder, tmp_path / "encoder")
    pq.write_table(rows, tmp_path / "log.parquet")
    words = f"data={tmp_path}/log.parquet", f"items={write_csv(tmp_path / 'albums.csv', albums)}"
    run("prepare", *words, f"encoder={encoder}", f"out={tmp_path / 'prepared'}")
    shutil.rmtree(encoder)
    task = task_for("tafa_next", tmp_path / "prepared", *SMALL_NEXT)
    assert task.model.feature_spec.columns == 2 and not task.model.reads_sentences
    sentences, numbered = learned_features(task.data)[-1].toarray(), task.data.catalogue().ids.to_pylist()
    jazz, more_jazz, folk, blank = (numbered.index(id_) for id_ in ("jazz-01", "jazz-02", "folk-01", "blank"))
    assert sentences[jazz] @ sentences[more_jazz] == pytest.approx(1, abs=1e-3)
    assert sentences[jazz] @ sentences[folk] < 0.3 and not sentences[blank].any()
    served = fit("tafa_next", tmp_path / "prepared", epochs=1, device="cpu", model={"dim": 16})
    assert len(served.recommend_new(["jazz-01"], 5)) == 5
