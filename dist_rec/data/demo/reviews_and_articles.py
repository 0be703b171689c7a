"""Generated data with planted tastes, so that every command runs without a download."""

import numpy as np
import pyarrow as pa

GENRES = {
    "jazz": "saxophone swing bebop trumpet improvised quartet smoky brushes standards modal",
    "metal": "riffs distortion growl thrash headbanging shredding blastbeat doom heavy amplifiers",
    "folk": "banjo ballad acoustic fiddle storytelling porch harmonies mandolin rustic campfire",
    "techno": "synth kick warehouse loops rave sequencer pulsing modular dancefloor minimal",
    "opera": "soprano aria libretto tenor overture chorus baritone staging tragic conductor",
    "reggae": "dub offbeat roots island bassline skank echo steppers sunshine riddim",
    "blues": "slide harmonica delta shuffle weary crossroads bottleneck twelve moaning juke",
    "hiphop": "rhymes sampling verses turntable flow breakbeat cypher punchlines scratching mixtape",
}
_PRAISE = "superb wonderful favourite brilliant lovely essential"
_BLAME = "dull boring tedious disappointing forgettable flat"
_FILLER = "album record track sound listen bought played songs evening friend cover price"


def demo_reviews(users: int = 600, albums_per_genre: int = 40, seed: int = 0) -> pa.Table:
    """Each listener likes two genres, mostly buys those, and writes in the album's genre's words."""
    rng = np.random.default_rng(seed)
    names = list(GENRES)
    genre_of = np.repeat(np.arange(len(names)), albums_per_genre)
    fame = np.tile(1 / np.arange(3, albums_per_genre + 3), len(names))
    rows = []
    for user in range(users):
        suits = np.isin(genre_of, rng.choice(len(names), 2, replace=False))
        chance = fame * np.where(suits, 1, 0.04)
        count = min(len(chance), 6 + rng.poisson(8))
        for album in rng.choice(len(chance), count, replace=False, p=chance / chance.sum()):
            genre = names[genre_of[album]]
            liked = rng.random() < (0.92 if suits[album] else 0.2)
            sources = (GENRES[genre], 5), (_PRAISE if liked else _BLAME, 2), (_FILLER, 4)
            words = [
                word for pool, most in sources for word in rng.choice(pool.split(), rng.integers(most) + 1)
            ]
            rows.append(
                {
                    "user_id": f"listener-{user:04d}",
                    "item_id": f"{genre}-{album % albums_per_genre:02d}",
                    "rating": int(rng.integers(4, 6) if liked else rng.integers(1, 4)),
                    "timestamp": 1_600_000_000 + int(rng.integers(10**8)),
                    "text": " ".join(rng.permutation(words)).capitalize() + ".",
                }
            )
    return pa.Table.from_pylist(rows)


FIELDS = {
    "astronomy": "galaxy redshift lens stellar quasar nebula nova orbit flux comet halo pulsar",
    "genetics": "genome allele mutation exon chromosome promoter splicing locus gene enzyme codon plasmid",
    "economics": "inflation tariff labour auction monopoly wages tax credit subsidy trade pricing demand",
    "robotics": "actuator gripper odometry joint lidar wheel torque servo planning grasp drone gait",
    "climate": "monsoon glacier aerosol drought ocean warming carbon rain frost cyclone albedo methane",
    "linguistics": "syntax phoneme dialect verb lexicon prosody corpus grammar vowel tense clause creole",
}
_ACADEMIC = "study results method analysis evidence model approach data effect framework theory survey"


def demo_articles(articles: int = 480, seed: int = 0) -> dict[str, pa.Table]:
    """Each article is on one of a field's three topics. Its author cites that topic, and reads it."""
    rng = np.random.default_rng(seed)
    fields = [words.split() for words in FIELDS.values()]
    names, topics = list(FIELDS), np.arange(articles) % (3 * len(FIELDS))
    ids = [f"{names[topic // 3]}-{number:03d}" for number, topic in enumerate(topics)]

    def text(topic: int, length: int) -> str:
        field = fields[topic // 3]
        pools = field[topic % 3 :: 3], field, _ACADEMIC.split(), fields[rng.integers(len(fields))]
        return " ".join(rng.choice(pools[pool]) for pool in rng.choice(4, length, p=[0.3, 0.2, 0.35, 0.15]))

    catalogue, judged, feedback = [], [], []
    for number, topic in enumerate(topics.tolist()):
        title, abstract = text(topic, 4).title(), text(topic, int(rng.integers(4, 13))).capitalize() + "."
        catalogue.append({"article_id": ids[number], "title": title, "abstract": abstract})
        peers = rng.permutation(np.flatnonzero((topics == topic) & (np.arange(articles) != number)))
        author = {"user_id": f"author-{number:03d}", "label": 1}
        judged += [{"query_id": ids[number], "article_id": ids[peer], **author} for peer in peers[:3]]
        feedback += [{"article_id": ids[peer], **author} for peer in peers[3:6]]
    tables = {"articles": catalogue, "train": judged, "feedback": feedback}
    return {name: pa.Table.from_pylist(rows) for name, rows in tables.items()}
