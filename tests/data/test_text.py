"""Tokens and word vectors."""

import gzip
import random

import numpy as np
import pyarrow as pa
import pytest

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.text.tokens import tokenize, tokenize_column
from dist_rec.data.text.vectors import TextSample, word_vectors
from dist_rec.data.text.vocabulary import MAX_TOKENS, Vocabulary, document_counts

VOCABULARY = Vocabulary(["amp", "paris", "missing"], [2, 2, 2])
ENTRIES = {"Paris": [9, 9], "amp": [1, 2], "paris": [3, 4.5], "other": [5, 6]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Great amp!It's LOUD, 100W", ["great", "amp", "it", "s", "loud", "100w"]),
        ("one<br />two &amp; <a href='x y'>three</a>&#34;", ["one", "two", "three"]),
        ("I <3 it, 2 > 1", ["i", "3", "it", "2", "1"]),
        ("Cafe\u0301 CAFÉ Хорошо 很好ok", ["café", "café", "хорошо", "很", "好", "ok"]),
        ("हिन्दी\u00a0text", ["हिन्दी", "text"]),
    ],
)
def test_tokens(text, words):
    assert tokenize(text) == words


@pytest.mark.parametrize("seed", range(10))
def test_the_column_tokenizer_equals_the_plain_one(seed, monkeypatch):
    monkeypatch.setattr("dist_rec.data.text.tokens._WORTH_COMPILING", 0 if seed else 2**30)
    monkeypatch.setattr("dist_rec.data.text.tokens._USUAL_ENTRIES", 4)
    rng = random.Random(seed)
    bits = [
        "a",
        "B",
        "é",
        "好",
        " ",
        " ",
        "\n",
        "\u00a0",
        "\x1c",
        "<",
        ">",
        "<i>",
        "&amp;",
        "&",
        "_",
        "'",
        "7",
        "İ",
        "/",
        "LongerThanEight",
    ]
    texts = [None, "", *("".join(rng.choices(bits, k=rng.randrange(30))) for _ in range(200))]
    tokens, words = tokenize_column(pa.array(texts)[seed % 2 :])
    found = [[words[token].as_py() for token in tokens[n]] for n in range(len(tokens))]
    assert found == [tokenize(text or "") for text in texts[seed % 2 :]]


@pytest.mark.parametrize("seed", range(3))
def test_the_compiled_counts_and_ids_of_words_equal_the_plain_ones(seed, monkeypatch):
    rng, words = np.random.default_rng(seed), pa.array(["paris", "unknown", "amp", "rare"])
    lengths = rng.choice([0, 1, 3, 2 * MAX_TOKENS], 40)
    values = rng.choice(4, lengths.sum(), p=[0.4, 0.3, 0.299, 0.001]).astype(np.int32)
    tokens, texts, documents = (
        Ragged.from_lengths(values, lengths),
        rng.permutation(40)[:30],
        rng.integers(9, size=30),
    )

    def results():
        ids = VOCABULARY.renumber(tokens, words)
        return (
            ids.values.tolist(),
            ids.offsets.tolist(),
            document_counts(tokens, texts, documents, 4).tolist(),
        )

    plain = results()
    monkeypatch.setattr("dist_rec.data.text.vocabulary._WORTH_COMPILING", 0)
    assert results() == plain


def test_encoding_drops_unknown_words_and_caps_the_length():
    encoded = VOCABULARY.encode(pa.array(["Paris has an amp", None, "amp " * 600]))
    assert [encoded[0].tolist(), encoded[1].tolist(), len(encoded[2])] == [[2, 1], [], MAX_TOKENS]


@pytest.mark.parametrize("name", ["glove.txt", "glove.txt.gz", "fasttext.vec", "word2vec.bin"])
def test_vector_files(tmp_path, name):
    lines = [f"{word} {x} {y}\n".encode() for word, (x, y) in ENTRIES.items()]
    if name == "word2vec.bin":
        lines = [word.encode() + b" " + np.array(v, "<f4").tobytes() + b"\n" for word, v in ENTRIES.items()]
    content = b"".join([*lines, b". . . 7 8\n"] if name.startswith("glove") else [b"4 2\n", *lines])
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    vectors, covered = word_vectors(str(tmp_path / name), VOCABULARY, TextSample(), dim=64)
    assert (covered, vectors[:3].tolist()) == (2, [[0, 0], [1, 2], [3, 4.5]])
    assert np.isfinite(vectors[3]).all() and vectors[3].any()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("amp 1 2\nparis 3\n", "line 2"),
        ("other 1 2\n", "none of the data's 3 words"),
        ("amp 1 two\n", "two"),
        ("amp 1 nan\n", "not finite"),
    ],
)
def test_bad_vector_files(tmp_path, content, message):
    (tmp_path / "bad.txt").write_text(content)
    with pytest.raises(DistRecError, match=message):
        word_vectors(str(tmp_path / "bad.txt"), VOCABULARY, TextSample(), dim=64)


@pytest.mark.parametrize("dim", [10, 32, 64])
@pytest.mark.parametrize("words", [5, 300])  # of five, a pair often draws one negative twice
def test_skip_gram_fits_the_vectors_that_gensim_does(dim, words):
    from gensim.models import Word2Vec

    from dist_rec.data.text.skip_gram import SkipGram

    rng = np.random.default_rng(0)
    texts = [(rng.zipf(1.3, length) % words + 1).tolist() for length in rng.integers(1, 60, 500)]
    settings = {"sg": 1, "window": 20, "negative": 3, "min_count": 1, "sample": 1 / words, "workers": 1}
    ours, plain = (kind(texts, vector_size=dim, epochs=2, **settings).wv for kind in (SkipGram, Word2Vec))
    assert ours.index_to_key == plain.index_to_key
    np.testing.assert_allclose(ours.vectors, plain.vectors, atol=0.01 * np.abs(plain.vectors).max())
