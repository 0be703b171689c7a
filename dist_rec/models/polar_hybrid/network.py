"""What `polar_hybrid` trains, and how it then represents a text."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor

from dist_rec.core.ragged import Ragged
from dist_rec.data.prepared import Sizes
from dist_rec.data.text.sentences import stored_sentences
from dist_rec.data.views import TrainingData
from dist_rec.models.article_scoring import ArticleModel, differing
from dist_rec.models.base import Trained, finite
from dist_rec.models.polar.network import MatchingBatch, MatchingNetwork
from dist_rec.models.polar_hybrid.config import PolarHybridConfig
from dist_rec.models.polar_hybrid.embedding import ArticleEmbedding, Bags
from dist_rec.models.polar_hybrid.phrases import Phrases
from dist_rec.models.polar_hybrid.representations import Representations
from dist_rec.models.polar_hybrid.tables import tf_idf
from dist_rec.models.polar_hybrid.wording import Wording
from dist_rec.nn.word_vectors import idf
from dist_rec.parallel.row_blocks import ALONE, dense_rows, rows_in, sparse_rows
from dist_rec.parallel.world import World
from dist_rec.search.word_index import WordIndex

_BLOCK = {"cpu": 2**13, "cuda": 2**18}  # articles at a time


class HybridBatch(NamedTuple):
    bags: Bags  # the queries, then the candidates, then the support articles
    support_owners: Tensor
    support_weights: Tensor
    masked: Tensor  # [queries, candidates]; query i's answer is candidate i
    pairs: MatchingBatch | None


class HybridNetwork(Trained, ArticleModel):
    config: PolarHybridConfig

    def __init__(self, config: PolarHybridConfig, sizes: Sizes) -> None:
        super().__init__(config, sizes)
        sentence_dim = sizes.sentence_dim if config.sentences else 0
        self.encoder = ArticleEmbedding(sizes, config.dim, config.word_dropout, sentence_dim)
        self.polar = MatchingNetwork(config, sizes) if config.cnn_share and sizes.grades else None
        self._wording: Wording | None = None

    @property
    def reads_sentences(self) -> bool:
        return self.encoder.from_sentences is not None

    @property
    def uses_every_weight(self) -> bool:
        return True

    @classmethod
    def idle_keys(cls, config: PolarHybridConfig, sizes: Sizes) -> set[str]:
        if not (config.cnn_share and (sizes.grades or not sizes.items)):
            return {"alpha", "beta", "dropout", "terms"}
        return MatchingNetwork.idle_keys(config, sizes)

    @property
    def matching_network(self) -> MatchingNetwork | None:
        return self.polar

    @torch.no_grad()
    def initialise(self, data: TrainingData) -> None:
        documents = torch.from_numpy(data.word_documents())
        self.statistics.keep(documents=documents, counts=torch.tensor(data.item_counts()))
        self.rarity = idf(documents, self.sizes.items).numpy()
        self.encoder.start_from(torch.from_numpy(data.word_vectors()), documents)
        if self.polar is not None:
            self.polar.initialise(data)
        if self.reads_sentences:
            vectors = torch.from_numpy(stored_sentences(data))
            written = vectors.any(1, keepdim=True)
            centre = vectors.sum(0) / written.sum()
            F.normalize(vectors.sub_(centre), out=vectors)
            self.statistics.keep(sentences=vectors.mul_(written), sentence_centre=centre)

    def parameter_groups(self) -> list[dict[str, Any]]:
        own: list[dict[str, Any]] = [{"params": list(self.encoder.parameters())}]
        return own if self.polar is None else own + self.polar.parameter_groups()

    def forward(self, batch: HybridBatch) -> Tensor:
        sizes = [*batch.masked.shape, len(batch.support_owners)]
        bags = batch.bags if self.sizes.grades else batch.bags.halved(sizes[0], self.sizes.words)
        sentences = self._sentences()
        if sentences is not None and not self.sizes.grades:  # they would give the other half away
            sentences = 0 * sentences
        queries, candidates, support = self.encoder(bags, sentences).split(sizes)
        queries = queries.index_add(0, batch.support_owners, support * batch.support_weights[:, None])
        logits = (F.normalize(queries, eps=1e-3) @ candidates.T).float() / self.config.temperature
        logits = logits.masked_fill(batch.masked, -torch.inf)
        # Each query picks its answer among the candidates, and each answer its query.
        loss = -logits.log_softmax(1).diagonal().sum() - logits[:, : sizes[0]].log_softmax(0).diagonal().sum()
        return loss if self.polar is None else loss + self.polar(batch.pairs)

    def _sentences(self) -> Tensor | None:
        return self.statistics["sentences"] if self.reads_sentences else None

    def tf_idf(self, corpus: Ragged, world: World = ALONE) -> csr_array:
        documents = self.statistics.on_host("documents")
        articles = self.sizes.items
        return sparse_rows(
            len(corpus), lambda rows: tf_idf(rows_in(corpus, rows), documents, articles), world
        )

    def wording(self, corpus: Ragged, world: World = ALONE) -> Wording:
        if not (kept := self._wording) or kept.corpus is not corpus:
            phrases = Phrases.counted(corpus, world)
            matrices = {"words": self.tf_idf(corpus, world), "phrases": phrases.of(corpus, world)}
            indexes = {name: WordIndex(matrix) for name, matrix in matrices.items()}
            kept = self._wording = Wording(corpus, phrases, indexes)
        return kept

    @torch.no_grad()
    def own_vectors(self, corpus: Ragged, sentences: Tensor | None = None, world: World = ALONE) -> Tensor:
        rarity = idf(torch.from_numpy(self.statistics.on_host("documents")), self.sizes.items).numpy()
        sentences = self._sentences() if sentences is None else sentences

        def block(rows: slice) -> np.ndarray:
            bags = Bags.of(corpus, np.arange(rows.start, rows.stop), rarity).sent_to(self.device)
            return finite(self.encoder(bags, sentences).cpu()).numpy()

        return torch.from_numpy(dense_rows(len(corpus), block, world, _BLOCK[self.device.type]))

    def _centred(self, sentences: np.ndarray) -> Tensor:
        vectors = torch.from_numpy(sentences).to(self.device)
        return F.normalize(vectors - self.statistics["sentence_centre"]) * vectors.any(1, keepdim=True)

    def unlinked_representations(
        self, corpus: Ragged, world: World = ALONE, own: np.ndarray | None = None
    ) -> Representations:
        """Encode the corpus without regard to links. A saved model may have its `own` vectors."""
        own = self.own_vectors(corpus, world=world).numpy() if own is None else own
        sentences = self.statistics.on_host("sentences") if self.reads_sentences else None
        if not self.config.lexical:
            return Representations(corpus, own, own, None, None, sentences)
        indexes = self.wording(corpus, world).indexes
        words = indexes["words"].results
        return Representations(
            corpus, own, own, words, indexes["phrases"].results, sentences, word_indexes=indexes
        )

    def unlinked_texts(self, corpus: Ragged, texts: Ragged, sentences: np.ndarray | None) -> Representations:
        """Encode texts that are not in the corpus."""
        centred = None if sentences is None else self._centred(sentences)
        own = self.own_vectors(texts, centred).numpy()
        on_host = None if centred is None else centred.cpu().numpy()
        if not self.config.lexical:
            return Representations(texts, own, own, None, None, on_host)
        phrases = self.wording(corpus).known_phrases.of(texts)
        return Representations(texts, own, own, self.tf_idf(texts), phrases, on_host)

    def has_other_sentences(
        self, numbers: np.ndarray, texts: pa.Array, sentences: np.ndarray | None
    ) -> np.ndarray:
        if sentences is None:
            return super().has_other_sentences(numbers, texts, sentences)
        return differing(self.statistics["sentences"][numbers], self._centred(sentences))
