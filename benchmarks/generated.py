"""Generated logs, reviews and articles of any size. They keep to topics, and follow power laws."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

_WORDS, _TOPICS, _FILE_ROWS, _BLOCK_ROWS = 60_000, 1000, 1_000_000, 50_000
# A taste has as many users and items in a log of any size, so it is as hard to find.
TASTE_USERS = 150
TASTE_ITEMS = 50
_TASTE_ROWS = 10 * TASTE_USERS
_TASTE_SHARE = 0.75  # of the rows; the others are of items that are popular with everyone
_FIRST_SECOND = 1_700_000_000
_NEWCOMERS = 10**10  # a multiple of it is added to the number of a new user
_DAY = 86_400
_LOG_DAYS = 365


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


def write_events(folder: Path, rows: int, repeats: float = 0.0, catalogue: Path | None = None) -> Path:
    """Write a year's log of a tenth as many users and a thirtieth as many items, a million rows to a file.

    `repeats` is the share of rows that repeat a user and item. A finished folder is used again.
    """
    tastes = max(1, rows // _TASTE_ROWS)
    if catalogue and not catalogue.exists():
        _write_catalogue(catalogue, tastes * TASTE_ITEMS)
    if (folder / "_SUCCESS").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    files = -(-rows // _FILE_ROWS)
    for number in range(files):
        rng = np.random.default_rng(number)
        first, last = (rows * end // files for end in (number, number + 1))
        users = _active_users(rng, np.arange(first // 10, last // 10), last - first, tastes * TASTE_ITEMS)
        items = _chosen_items(rng, users, tastes)
        again = 1 + np.flatnonzero((users[1:] == users[:-1]) & (rng.random(len(users) - 1) < repeats / 0.9))
        items[again] = items[again - 1]
        table = _event_table(users, items, rng.integers(_LOG_DAYS * _DAY, size=len(users)))
        pq.write_table(table, folder / f"events-{number:03}.parquet", row_group_size=_BLOCK_ROWS)
    (folder / "_SUCCESS").touch()
    return folder


def write_later_events(file: Path, log_rows: int, rows: int = 2000, day: int = 0) -> Path:
    """Write the rows of a day after the log's end, by a quarter as many users. A tenth of those are new.

    They suit any log of at least `log_rows`, so the same file can be added to logs of several sizes.
    """
    rng = np.random.default_rng([1, day])
    users = np.sort(np.resize(rng.choice(log_rows // 10, max(1, rows // 4), replace=False), rows))
    items = _chosen_items(rng, users, max(1, log_rows // _TASTE_ROWS))
    users = np.where(users % 10, users, users + (day + 1) * _NEWCOMERS)
    table = _event_table(users, items, (_LOG_DAYS + day) * _DAY + rng.integers(_DAY, size=rows))
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)
    return file


def taste_of(generated_id: str) -> int:
    """Return the planted taste of a user or an item of `write_events`."""
    kind, _, number = generated_id.rpartition("-")
    return int(number) % _NEWCOMERS // (TASTE_ITEMS if kind == "item" else TASTE_USERS)


def _active_users(rng: np.random.Generator, users: np.ndarray, rows: int, items: int) -> np.ndarray:
    """Return the user of each row, in order. Everyone has three, and the rest follow Pareto's law."""
    activity = np.minimum(rng.pareto(1.5, len(users)) + 0.5, min(items / 16, 5000))
    return users.repeat(3 + rng.multinomial(rows - 3 * len(users), activity / activity.sum()))


def _chosen_items(rng: np.random.Generator, users: np.ndarray, tastes: int) -> np.ndarray:
    """Return an item for each of the rows of `users`. No user has one twice."""
    count = tastes * TASTE_ITEMS
    items = np.zeros(len(users), np.int64)
    pending = np.arange(len(users))
    for attempt in range(100):
        size = len(pending)
        rank = _skewed(rng, count, size) if attempt < 3 else rng.integers(count, size=size)
        popular = rank % tastes * TASTE_ITEMS + rank // tastes
        taste = users[pending] // TASTE_USERS % tastes
        own = taste * TASTE_ITEMS + (rng.random(size) ** 1.5 * TASTE_ITEMS).astype(int)
        items[pending] = np.where(rng.random(size) < (_TASTE_SHARE if attempt < 3 else 0), own, popular)
        open_rows = np.flatnonzero(np.isin(users, users[pending], kind="table"))
        firsts = np.unique(users[open_rows] * count + items[open_rows], return_index=True)[1]
        pending = np.delete(open_rows, firsts)
        if not len(pending):
            break
    return items


def _event_table(users: np.ndarray, items: np.ndarray, seconds: np.ndarray) -> pa.Table:
    order = np.argsort(seconds)
    columns = {"user_id": _ids("user", users[order]), "item_id": _ids("item", items[order])}
    return pa.table(columns | {"timestamp": _FIRST_SECOND + seconds[order]})


def _ids(kind: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(kind, pc.cast(numbers, pa.string()), "-")


def _write_catalogue(file: Path, count: int) -> None:
    """A category holds twenty tastes, and a brand and a price say nothing."""
    rng = np.random.default_rng(0)
    numbers = np.arange(count)
    entries = {
        "item_id": _ids("item", numbers),
        "category": _ids("category", numbers // (20 * TASTE_ITEMS)),
        "brand": _ids("brand", _skewed(rng, 1000, count)),
        "price": rng.lognormal(3, 1, count).round(2),
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(entries), file)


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
