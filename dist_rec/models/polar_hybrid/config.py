"""`polar_hybrid`'s hyperparameters."""

from dataclasses import dataclass

from dist_rec.config import option
from dist_rec.models.polar.config import MatchingConfig


@dataclass
class PolarHybridConfig(MatchingConfig):
    """The inherited keys are the CNN's, except `near_negatives`, which the embedding shares."""

    dim: int = option(256, "width of the article embedding", at_least=1)
    temperature: float = option(0.1, "the cosine is divided by this in training", above=0)
    word_dropout: float = option(0.1, "dropout on the words of the embedding", at_least=0, below=1)
    negatives: int = option(256, "articles drawn for a step's softmax, beside its own", at_least=0)
    episodes: float = option(
        0.5, "share of training queries that get a support set", at_least=0, below=1.0001
    )
    dislike: float = option(
        0.5, "how hard a support article labelled 0 pushes its neighbours down", at_least=0
    )

    cnn_share: float = option(
        0.125, "share of a step's queries that train POLAR's CNN; 0 leaves it out", at_least=0, below=1.0001
    )
    lexical: bool = option(True, "use TF-IDF scores, of words and phrases, and candidates")
    links: bool = option(True, "use what an article is linked to, and listed with, in the training rows")
    stand_ins: int = option(20, "nearest articles that stand in for the links of one with none", at_least=0)
    sentences: bool = option(True, "use the sentence vectors, if the data was prepared with encoder=")
    blend: bool = option(True, "fit the weights of the scores and of the clicks on validation rows")
    rerank: bool = option(True, "order a search's candidates with a network fitted on validation rows")
    catalogue: bool = option(True, "let that network read the articles' dates and other columns")
    fair_share: bool = option(True, "give articles without links as much of the lists as of the positives")
