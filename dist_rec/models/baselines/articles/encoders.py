"""The cosine of one vector for each article: Doc2Vec (Le and Mikolov, 2014), or a sentence encoder."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_rec.config import ModelConfig, option
from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.matrices import read_corpus
from dist_rec.data.text.encoder_pins import pinned
from dist_rec.data.text.sentences import article_sentences, sentence_vectors
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import ArticleModel, NewArticles, TextQuery, differing
from dist_rec.models.base import ScoredOnHost
from dist_rec.models.pair_scorer import row_products
from dist_rec.parallel.row_blocks import ALONE
from dist_rec.parallel.world import World


class CosineModel(ScoredOnHost, ArticleModel):
    vectors: Tensor

    @classmethod
    def reads_word_vectors(cls, config: Any) -> bool:
        return False

    def keep(self, vectors: np.ndarray) -> None:
        self.register_buffer("vectors", F.normalize(torch.from_numpy(vectors)))

    def score_pairs(self, corpus: Ragged, left: np.ndarray, right: np.ndarray) -> Tensor:
        vectors = self.embedding(corpus)
        return torch.from_numpy(row_products(vectors, vectors)(left, right))

    def embedding(self, corpus: Ragged, world: World = ALONE) -> np.ndarray:
        return self.vectors.numpy()


@dataclass
class Doc2VecConfig(ModelConfig):
    dim: int = option(100, "width of the vectors", at_least=1)
    passes: int = option(20, "passes over the corpus", at_least=1)
    rate: float = option(0.05, "gensim's initial learning rate", above=0)
    memory: bool = option(False, "distributed memory, not the distributed bag of words")


class Doc2Vec(CosineModel):
    """Through gensim, on one thread so that it is reproducible. The vectors are centred."""

    Config = Doc2VecConfig

    def fit(self, data: TrainingData, seed: int) -> None:
        from gensim.models import doc2vec

        corpus, config = read_corpus(data.shards("articles")), self.config
        texts = [doc2vec.TaggedDocument(corpus[number].tolist(), [number]) for number in range(len(corpus))]
        settings = {
            "vector_size": config.dim,
            "epochs": config.passes,
            "alpha": config.rate,
            "dm": int(config.memory),
        }
        vectors = doc2vec.Doc2Vec(texts, min_count=1, workers=1, seed=seed, **settings).dv.vectors
        self.keep((vectors - vectors.mean(0)) * (corpus.lengths > 0)[:, None])

    def text_query(
        self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None
    ) -> TextQuery:
        raise DistRecError("doc2vec learns a vector for each article, so it cannot encode another text")

    def add_articles(self, new: NewArticles) -> None:
        if len(new.texts):
            raise DistRecError("doc2vec learns a vector for each article, so train it again on all of them")


@dataclass
class SentenceEncoderConfig(ModelConfig):
    encoder: str = option("sentence-transformers/all-MiniLM-L6-v2", "a sentence-transformers name or folder")


class SentenceEncoder(CosineModel):
    """The pretrained encoder as it is, on the articles' full text."""

    Config = SentenceEncoderConfig
    seeded = False
    fits_on_gpu = True
    reads_raw_text = True

    def fit(self, data: TrainingData, seed: int) -> None:
        encoder = pinned(self.config.encoder)
        self.keep(article_sentences(data, encoder, self.device.type))
        # As a buffer, the pin stays with its vectors in a checkpoint and in every version.
        self.register_buffer("pinned_encoder", torch.tensor(list(encoder.encode()), dtype=torch.uint8))

    def _encoder(self) -> str:
        stored = dict(self.named_buffers()).get("pinned_encoder")
        return self.config.encoder if stored is None else bytes(stored.tolist()).decode()

    def text_query(
        self, corpus: Ragged, text: str, tokens: Ragged, sentences: np.ndarray | None
    ) -> TextQuery:
        vector = sentence_vectors(self._encoder(), pa.array([text]), self.device.type, is_query=True)
        vector, vectors = F.normalize(torch.from_numpy(vector)).numpy(), self.embedding(corpus)
        scorer = self.scorer(corpus)._replace(query=row_products(vector, vectors))
        return TextQuery(tokens, vector, None, lambda mode: scorer)

    def has_other_sentences(
        self, numbers: np.ndarray, texts: pa.Array, sentences: np.ndarray | None
    ) -> np.ndarray:
        return differing(self.vectors[numbers], self._encoded(texts))

    def add_articles(self, new: NewArticles) -> None:
        if len(new.texts):
            self.keep(new.placed(self.vectors, self._encoded(new.texts)).numpy())

    def _encoded(self, texts: pa.Array) -> Tensor:
        return F.normalize(torch.from_numpy(sentence_vectors(self._encoder(), texts, self.device.type)))
