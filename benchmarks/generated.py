"""Generated reviews and articles of any size. They keep to topics, and their words follow a power law."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

_WORDS, _TOPICS, _FILE_ROWS, _BLOCK_ROWS = 60_000, 1000, 1_000_000, 50_000


def _skewed(rng: np.random.Generator, count: int, size: int | tuple[int, ...]) -> np.ndarray:
    """Numbers below `count`, by about Zipf's law."""
    return (count ** rng.random(size, np.float32)).astype(np.int32).clip(1, count) - 1


def lexicon() -> list[str]:
    """Made-up words, the common ones short."""
    rng, letters = np.random.default_rng(0), np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = ("".join(rng.choice(letters, 2 + int(np.log(n + 1) * 0.6))) for n in range(_WORDS))
    return list(dict.fromkeys(words))


def write_reviews(folder: Path, rows: int, words: int = 60, suffix: str = "parquet") -> Path:
    """`rows` reviews by a tenth as many users, of a tenth as many items. A finished folder is used again."""
    if (folder / "_SUCCESS").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    rng, plain, count = np.random.default_rng(0), lexicon(), rows // 10
    spellings = pa.array([form for word in plain for form in (word, f"{word},", f"{word}.", word.title())])
    for first in range(0, rows, _FILE_ROWS):
        blocks = []
        for start in range(first, min(rows, first + _FILE_ROWS), _BLOCK_ROWS):
            numbers = np.arange(start, min(rows, start + _BLOCK_ROWS))
            size, users = (
                len(numbers),
                np.where(numbers < count, numbers, rng.integers(count, size=len(numbers))),
            )
            topics = (users * 7 + rng.integers(3, size=size)) % _TOPICS
            items = (topics + _TOPICS * (rng.random(size) ** 2 * count / _TOPICS).astype(int)) % count
            items = np.where(numbers < count, numbers * 7 % count, items)  # so that every item occurs
            common, topical = _skewed(rng, len(plain), (size, words)), _skewed(rng, 50, (size, words))
            chosen = np.where(
                rng.random((size, words)) < 0.2, 2000 + items[:, None] % _TOPICS * 50 + topical, common
            )
            forms = rng.choice(4, (size, words), p=[0.85, 0.05, 0.05, 0.05])
            texts = pa.ListArray.from_arrays(
                np.arange(size + 1) * words, spellings.take((4 * chosen + forms).ravel())
            )
            block = {
                "user_id": pc.binary_join_element_wise("user-", pc.cast(users, pa.string()), ""),
                "item_id": pc.binary_join_element_wise("item-", pc.cast(items, pa.string()), ""),
                "rating": rng.choice([2, 4, 5], size),
                "timestamp": rng.integers(10**9, 2 * 10**9, size),
                "text": pc.binary_join(texts, " "),
            }
            blocks.append(pa.table(block))
        write = pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv
        options = {"row_group_size": _BLOCK_ROWS} if suffix == "parquet" else {}
        write(pa.concat_tables(blocks), folder / f"reviews-{first // _FILE_ROWS}.{suffix}", **options)
    (folder / "_SUCCESS").touch()
    return folder


def write_articles(folder: Path, count: int, words: int = 120) -> Path:
    """Articles in topics of twenty. Each is judged to be related to three others of its topic."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    plain = lexicon()
    numbers = np.arange(count)
    topical = 2000 + numbers[:, None] // 20 % _TOPICS * 50 + _skewed(rng, 50, (count, words))
    chosen = np.where(rng.random((count, words)) < 0.2, topical, _skewed(rng, len(plain), (count, words)))
    texts = pa.ListArray.from_arrays(np.arange(count + 1) * words, pa.array(plain).take(chosen.ravel()))
    articles = {"article_id": numbers, "abstract": pc.binary_join(texts, " ")}
    pq.write_table(pa.table(articles), folder / "articles.parquet")
    queries = numbers.repeat(3)
    related = (queries // 20 * 20 + (queries + np.tile([1, 3, 7], count)) % 20) % count
    pq.write_table(pa.table({"query_id": queries, "article_id": related}), folder / "train.parquet")
    return folder


def write_word_vectors(file: Path) -> Path:
    """Random vectors of 50 dimensions for the `lexicon`, in GloVe's format."""
    rng = np.random.default_rng(0)
    lines = (f"{word} {' '.join(map(str, rng.normal(size=50).round(5)))}\n" for word in lexicon())
    file.write_text("".join(lines))
    return file


def clustered_vectors(count: int, width: int, rng: np.random.Generator, centres: np.ndarray) -> np.ndarray:
    """Points around `centres`, as far from their own as the centres are from the origin."""
    vectors = rng.standard_normal((count, width), np.float32)
    vectors += centres[rng.integers(len(centres), size=count)]
    return vectors
