"""Each paper's protocol, models, sweeps and claims."""

from typing import NamedTuple


class Claim(NamedTuple):
    """That one model's metric is higher than another's."""

    source: str  # in the paper
    better: str
    worse: str
    metric: str
    worse_metrics: tuple[str, ...] = ()  # if it is set against another metric: the first that there is


class Paper(NamedTuple):
    title: str
    protocol: tuple[str, ...]
    models: tuple[str, ...]
    with_text: tuple[str, ...]  # the models that data without text leaves out
    columns: tuple[str, ...]  # the metrics of its tables
    sweeps: dict[str, str]  # for a model, the key that is varied alone
    claims: tuple[Claim, ...]


_TAFA_BASELINES = "autorec", "cdae", "cml", "vaecf", "wrmf", "tarmf", "gate"
_TAFA_ABLATIONS = "tafa_base", "tafa_base_nce", "tafa_base_review", "tafa_base_nce_review"
_POLAR_BASELINES = "tfidf", "doc2vec", "wmd", "mvlstm", "duet", "drmm", "matchpyramid"

PAPERS = {
    "tafa": Paper(
        title="TAFA",
        protocol=("split_by=paper", "hide=train_positives"),
        models=(*_TAFA_BASELINES, *_TAFA_ABLATIONS, "tafa", "tafa_paper"),
        # Without text, `tafa` itself is BASE + NCE.
        with_text=("tarmf", "gate", *_TAFA_ABLATIONS[1:]),
        columns=("r_precision", "ndcg", *(f"{m}@{k}" for m in ("precision", "recall") for k in (5, 20, 50))),
        sweeps={"tafa": "model.fusion_dim"},
        claims=(
            *(Claim("tables 2 to 7", "tafa", other, "ndcg") for other in _TAFA_BASELINES),
            Claim("figure 3: the NCE head helps", "tafa_base_nce", "tafa_base", "ndcg"),
            Claim("figure 3: reviews help", "tafa_base_review", "tafa_base", "ndcg"),
            Claim("figure 3: reviews help more than NCE", "tafa_base_review", "tafa_base_nce", "ndcg"),
            Claim("figure 3: NCE adds to reviews", "tafa_base_nce_review", "tafa_base_review", "ndcg"),
            Claim("figure 3: reviews add to NCE", "tafa_base_nce_review", "tafa_base_nce", "ndcg"),
            Claim("figure 3: fusion beats concatenation", "tafa", "tafa_base_nce_review", "ndcg"),
        ),
    ),
    "polar": Paper(
        title="POLAR",
        protocol=("scope=candidates",),
        models=(*_POLAR_BASELINES, "polar_loc", "polar_glo", "polar"),
        with_text=(),
        columns=(
            *(f"ndcg@{k}" for k in (1, 3, 5, 10)),
            *(f"{support}_ndcg@{k}" for support in ("no_support", "one_shot") for k in (1, 3)),
        ),
        sweeps={"polar_loc": "model.alpha", "polar_glo": "model.beta"},
        claims=(
            *(Claim("without personalisation", "polar", other, "ndcg@3") for other in _POLAR_BASELINES),
            Claim(
                "POLAR-OS beats POLAR-ALL",
                "polar",
                "polar",
                "one_shot_ndcg@3",
                ("no_support_ndcg@3", "ndcg@3"),
            ),
            Claim("global weights help", "polar", "polar_loc", "ndcg@3"),
            Claim("local weights help", "polar", "polar_glo", "ndcg@3"),
        ),
    ),
}
