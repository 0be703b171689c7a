"""A generated journal, with what a search of articles should find planted in it.

Each paper is on a topic, and on one of its three strands, which its words hardly show. It cites earlier
papers of its strand, the recent ones and those of its own author more often.
"""

import random

TOPICS, STRANDS, YEARS, PAPERS_A_YEAR = 12, 3, range(2011, 2021), 108


def papers():
    rng, rows = random.Random(0), []
    for number in range(len(YEARS) * PAPERS_A_YEAR):
        topic, strand = divmod(number % (TOPICS * STRANDS), STRANDS)
        words = [f"topic{topic}word{rng.randrange(12)}" for _ in range(7)]
        words += [f"common{rng.randrange(60)}" for _ in range(6)]
        words += [f"topic{topic}strand{strand if rng.random() < 0.6 else rng.randrange(STRANDS)}"]
        rng.shuffle(words)
        row = {
            "article_id": f"t{topic}-s{strand}-{number}",
            "title": " ".join(words[:4]),
            "abstract": " ".join(words[4:]),
            "year": YEARS[number // PAPERS_A_YEAR],
            "authors": [f"author{topic}-{rng.randrange(6)}"],
        }
        earlier = [
            old for old in rows[number % (TOPICS * STRANDS) :: TOPICS * STRANDS] if old["year"] < row["year"]
        ]
        chances = [
            0.75 ** (row["year"] - old["year"]) * (1 + 5 * (old["authors"] == row["authors"]))
            for old in earlier
        ]
        cited = rng.choices(earlier, chances, k=7) if earlier else []
        rows.append(row | {"references": sorted({old["article_id"] for old in cited})})
    return rows


def tables():
    """Citations up to 2018 train, those of 2019 validate, and those of 2020 test."""
    rows = papers()

    def citations(years):
        return [
            {"query_id": row["article_id"], "article_id": cited}
            for row in rows
            if row["year"] in years
            for cited in row["references"]
        ]

    return {
        "articles": rows,
        "train": citations(range(2019)),
        "valid": citations([2019]),
        "test": citations([2020]),
    }
