"""`tafa_rank`'s part of training that is not gradient descent: its statistics and its blend."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array, vstack
from torch import Tensor

from dist_rec.config import TrainConfig
from dist_rec.data.histories import HISTORY_COLUMNS, Histories
from dist_rec.data.item_texts import ItemTexts
from dist_rec.data.prepared import vector_matrix
from dist_rec.data.shards import Share
from dist_rec.data.views import TrainingData
from dist_rec.evaluation.items import left_out, with_a_positive
from dist_rec.models.base import finite
from dist_rec.models.tafa_rank.model import TafaRank
from dist_rec.models.tafa_rank.text import TextSpace
from dist_rec.retrieval.torch_index import TorchIndex
from dist_rec.training.blending import Judged, shared_blend
from dist_rec.training.item_task import VectorTask
from dist_rec.training.world import World

_SHORTLIST = 128  # items of each user that the blend is fitted on
_BLEND_USERS = 4096
_TEXT_BLOCK_CELLS = 2**24  # words, about
_LEAST_POPULARITY = 0.05  # it must order the items for a user without any


class TafaRankTask(VectorTask):
    model: TafaRank

    def __init__(self, model: TafaRank, data: TrainingData, config: TrainConfig, world: World) -> None:
        super().__init__(model, data, config, world)
        self.blend_users = self.first_users(_BLEND_USERS)
        with torch.no_grad():
            self._measure_interactions()
            if model.text is not None:
                self._measure_texts(model.text)
            # Machines may round differently, and all must serve one model.
            for value in model.tensors().values():
                world.take_first(value)

    def _measure_interactions(self) -> None:
        model, world, shards = self.model, self.world, self.data.shards("users")
        rows = [csr_array((0, model.sizes.items), dtype=np.float32)]
        for table in Share(shards, HISTORY_COLUMNS, world.rank, world.size, self.training.total).in_order():
            users = self.data.histories(table)
            cells = model.input_weights(users), users.items.values, users.items.offsets.astype(np.int32)
            rows.append(csr_array(cells, shape=(len(users), model.sizes.items)))
        model.measure(vstack(rows, format="csr"), lambda part: world.add_up(torch.from_numpy(part)).numpy())

    def _measure_texts(self, text: TextSpace) -> None:
        """The reviews are read in blocks of users, which the ranks take in turn. The first gives the axes."""
        sizes, world, total = self.data.sizes, self.world, self.training.total
        columns = [*HISTORY_COLUMNS, "tokens"] + ["sentences"] * self.model.reads_sentences
        cells = sizes.rows * (sizes.typical_words + len(text.centre) // 8)
        step = max(1, _TEXT_BLOCK_CELLS * sizes.users // max(1, cells))

        def texts_from(start: int) -> ItemTexts:
            pieces = self.data.shards("users").pieces(start, min(start + step, total))
            users = self.data.histories(pa.concat_tables(piece.read(columns) for piece in pieces))
            return ItemTexts.of_reviews(users, sizes.words)

        encoded, blocks = text.items.new_zeros(sizes.items), range(0, total, step)[world.rank :: world.size]
        if world.leads:
            text.fit_words(first := texts_from(0))
            text.add(first, encoded)
            del first
        world.take_first(text.words)
        for start in filter(None, blocks):
            text.add(texts_from(start), encoded)
        world.add_up(text.items)
        text.finish(world.add_up(encoded))

    def step_batch(self, rows: pa.Table, rng: np.random.Generator, common: np.random.Generator) -> Any:
        return self.model.batch(self.data.histories(rows), rng, common)

    @torch.no_grad()
    def validation(self) -> dict[str, Any]:
        if self.model.config.blend:
            self.model.eval()
            start = self.model.usual_blend()
            self.model.blend.copy_(start.clamp(min=_LEAST_POPULARITY))
            fitted = shared_blend(self.world, self._shortlists(), start.numpy())
            popularity = self.model.parts.index("popularity")
            fitted[popularity] = max(fitted[popularity], _LEAST_POPULARITY)
            self.model.blend.copy_(torch.from_numpy(fitted))
        return super().validation()

    def _shortlists(self) -> Iterator[Judged]:
        """Validation users' best items under the usual blend, scored by each part."""
        items, weights = finite(self.model.item_matrix()), self.model.blend
        index, widths = TorchIndex(items), torch.tensor(list(self.model.widths.values()))
        # [columns, parts]: which part a column is of, less the weight that the items' side carries.
        of_part = torch.eye(len(widths)).repeat_interleave(widths, dim=0).to(items.device) / weights
        scored = (with_a_positive(table, "valid") for table in self.blend_users.in_order())
        for table in self.encoded(scored, self.data.query_rows.valid):
            users, vectors = Histories.from_table(table), vector_matrix(table["vector"])
            listed = index.search(vectors, _SHORTLIST, left_out(users, "valid", self.config.hide)).items
            numbers, real = (torch.from_numpy(array).to(items.device) for array in listed.padded())
            scores = _listed_parts(torch.from_numpy(vectors).to(items.device), items, numbers, of_part)[real]
            labels = users.liked_in("valid").contains(listed.owners, listed.values).astype(np.float32)
            yield Judged.of(listed, scores.cpu().numpy(), labels)


def _listed_parts(users: Tensor, items: Tensor, numbers: Tensor, of_part: Tensor) -> Tensor:
    """[users, listed, parts]. A few users at a time, so that their items' rows stay in cache."""
    step = 2 if users.is_cpu else 256
    blocks = zip(users.split(step), numbers.split(step), strict=True)
    return torch.cat(
        [torch.embedding(items, listed) @ (block[:, :, None] * of_part) for block, listed in blocks]
    )
