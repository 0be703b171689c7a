"""Generated reviews and articles whose ids tell their topic, so that any list can be checked.

An id is a number, and its topic is that number modulo the count of topics. Half of a text's words are its
topic's own, and the others follow a power law. The word vectors group each topic's words.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

REVIEW_TOPICS = 20
_TOPIC_ARTICLES = 500
_MOST_ARTICLE_TOPICS = 2000
_COMMON_WORDS = 8000
_TOPIC_WORDS = 12
_VECTOR_DIM = 64
_FEWEST_REVIEWS = 5  # of a user and of an item, as in the TAFA paper's sets
_STRAY_SHARE = 0.2  # of a user's reviews, which are of any topic
_POSITIVES = 5  # of a judged query
_BLOCK = 100_000


def article_topics(articles: int) -> int:
    return min(_MOST_ARTICLE_TOPICS, max(2, articles // _TOPIC_ARTICLES))


def write_reviews(folder: Path, users: int, items: int, rows: int, words: int) -> None:
    """Write reviews.parquet and vectors.bin. Some users write far more, and some items get far more."""
    rng = np.random.default_rng(0)
    activity = rng.lognormal(0, 1.2, users)
    further = rng.choice(users, rows - _FEWEST_REVIEWS * users, p=activity / activity.sum())
    authors = rng.permutation(np.concatenate([np.arange(users).repeat(_FEWEST_REVIEWS), further]))
    topics = np.where(rng.random(rows) < _STRAY_SHARE, rng.integers(users, size=rows), authors)
    topics %= REVIEW_TOPICS
    reviewed = np.empty(rows, np.int64)
    for topic in range(REVIEW_TOPICS):
        members = np.arange(topic, items, REVIEW_TOPICS)
        places = np.flatnonzero(topics == topic)
        popular = members[_skewed(rng, len(members), len(places))]
        reviewed[places] = np.concatenate([members.repeat(_FEWEST_REVIEWS), popular])[: len(places)]
    table = {
        "user_id": authors,
        "item_id": reviewed,
        "rating": rng.choice([2, 4, 5], rows, p=[0.2, 0.3, 0.5]),
        "text": _texts(rng, topics, words),
    }
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), folder / "reviews.parquet", row_group_size=_BLOCK)
    _write_vectors(folder / "vectors.bin", REVIEW_TOPICS)


def write_articles(folder: Path, articles: int, judged: int, words: int) -> None:
    """Write articles/ and vectors.bin. Each judged query cites articles of its topic, and some more often."""
    rng = np.random.default_rng(0)
    count = article_topics(articles)
    numbers = np.arange(articles)
    (folder / "articles").mkdir(parents=True, exist_ok=True)
    table = {"article_id": numbers, "abstract": _texts(rng, numbers % count, words)}
    pq.write_table(pa.table(table), folder / "articles/articles.parquet", row_group_size=_BLOCK)
    queries = rng.permutation(articles)[:judged].repeat(_POSITIVES)
    cited = queries % count + count * _skewed(rng, articles // count, len(queries))
    pq.write_table(pa.table({"query_id": queries, "article_id": cited}), folder / "articles/train.parquet")
    _write_vectors(folder / "vectors.bin", count)


def _skewed(rng: np.random.Generator, count: int, size: int | tuple[int, int]) -> np.ndarray:
    """Return numbers below `count`, by about Zipf's law."""
    return ((count + 1) ** rng.random(size)).astype(np.int32).clip(1, count) - 1


def _spellings(count: int) -> list[str]:
    letters = str.maketrans("0123456789", "bcdfgaeiou")
    return [f"w{number}".translate(letters) for number in range(count)]


def _texts(rng: np.random.Generator, topics: np.ndarray, words: int) -> pa.ChunkedArray:
    spellings = pa.array(_spellings(_COMMON_WORDS + (topics.max() + 1) * _TOPIC_WORDS))
    blocks = []
    for block in np.split(topics, range(_BLOCK, len(topics), _BLOCK)):
        shape = len(block), words
        topical = _COMMON_WORDS + block[:, None] * _TOPIC_WORDS + rng.integers(_TOPIC_WORDS, size=shape)
        chosen = np.where(rng.random(shape) < 0.5, topical, _skewed(rng, _COMMON_WORDS, shape))
        texts = pa.ListArray.from_arrays(np.arange(len(block) + 1) * words, spellings.take(chosen.ravel()))
        blocks.append(pc.binary_join(texts, " "))
    return pa.chunked_array(blocks)


def _write_vectors(file: Path, topics: int) -> None:
    """The file is in word2vec's binary format."""
    rng = np.random.default_rng(1)
    vectors = rng.normal(size=(_COMMON_WORDS + topics * _TOPIC_WORDS, _VECTOR_DIM)).astype("<f4")
    vectors[_COMMON_WORDS:] += rng.normal(size=(topics, _VECTOR_DIM)).repeat(_TOPIC_WORDS, 0)
    entries = zip(_spellings(len(vectors)), vectors, strict=True)
    body = b"".join(f"{word} ".encode() + vector.tobytes() for word, vector in entries)
    file.write_bytes(f"{len(vectors)} {_VECTOR_DIM}\n".encode() + body)
