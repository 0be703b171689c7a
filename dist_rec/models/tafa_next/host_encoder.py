"""Users' vectors on a CPU, at a cost that follows their rows alone. A model that has it stores none."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dist_rec.core.errors import DistRecError
from dist_rec.data.interactions.histories import Histories
from dist_rec.kernels.user_vectors import SequenceTables, SetTables, are_finite, encode_sequences, encode_sets
from dist_rec.models.base import finite
from dist_rec.models.tafa_next.network import TwoTowerNetwork
from dist_rec.models.tafa_next.rows import as_read
from dist_rec.models.tafa_next.sequence import HEADS, row_details

_NO_MASK = np.zeros(0, bool)
_THREAD_USERS = 128  # at least


class HostEncoder:
    """It is a `UserEncoder` that reads no texts, and copies no item table. Threads may share it."""

    def __init__(self, model: TwoTowerNetwork) -> None:
        """The model must be on the CPU, and have whole tables and no review encoder."""
        layout = model.vector_layout(model.config, model.sizes)
        self._model = model
        self._row_weights = model.input_weights
        self._width = sum(layout.widths.values())
        self._text_width = 0 if model.from_user_text is None else len(model.from_user_text)
        self._sets = _set_tables(model)
        self._sequences = None if model.sequence is None else _sequence_tables(model)
        self._sequence_temperature = float(model.config.sequence_temperature_for(model.sizes))
        widths = [layout.widths.get(part, 0) for part in ("learned", "sequence", "neighbours", "text")]
        self._starts = np.cumsum(widths)[1:]

    def __call__(self, users: Histories, text_sums: np.ndarray | None) -> np.ndarray:
        if text_sums is None:
            text_sums = np.zeros((len(users), self._text_width), np.float32)
        if len(users) < 2 * _THREAD_USERS or torch.get_num_threads() == 1:
            return self._encoded(users, text_sums)
        threads = min(torch.get_num_threads(), len(users) // _THREAD_USERS)
        blocks = np.array_split(np.arange(len(users)), threads)
        with ThreadPoolExecutor(threads) as pool:
            parts = pool.map(lambda rows: self._encoded(users.take(rows), text_sums[rows]), blocks)
            return np.concatenate(list(parts))

    def _encoded(self, users: Histories, text_sums: np.ndarray) -> np.ndarray:
        model = self._model
        users = as_read(users, model.feature_spec)
        if text_sums.shape != (len(users), self._text_width):  # the kernels check no widths
            raise DistRecError("the users' texts do not fit the model's weights; its files are damaged")
        # These are copies, since Numba would compile again for each read-only or strided array.
        lists = users.items.values.astype(np.int32), users.items.offsets.astype(np.int64)
        weights = model.set_weights(users, self._row_weights)
        vectors = np.zeros((len(users), self._width), np.float32)
        temperature = float(model.temperature)
        encode_sets(self._sets, *lists, weights, text_sums.copy(), temperature, self._starts, vectors)
        if self._sequences is not None:
            rows = row_details(users, self._row_weights.scale, model.sizes), users.baskets.astype(np.int32)
            encode_sequences(
                self._sequences, *lists, *rows, self._sequence_temperature, model.config.dim, vectors
            )
        if not are_finite(vectors):
            finite(torch.from_numpy(vectors))
        return vectors


def _set_tables(model: TwoTowerNetwork) -> SetTables:
    """Untied inputs are read as they are, without the items' content."""
    dim = model.config.dim
    text = None
    catalogue = None
    projections = [torch.zeros(0, dim)]
    if model.inputs is None and model.text is not None and model.from_item_text is not None:
        text = model.text.items
        projections.append(model.from_item_text)
    if model.inputs is None and model.from_catalogue is not None:
        catalogue = model.catalogue_vectors
        projections.append(model.from_catalogue[:, :dim])
    has_content = len(projections) > 1
    if model.from_user_text is not None:
        projections.append(model.from_user_text)
    return SetTables(
        free=_array((model.free if model.inputs is None else model.inputs).weight),
        has_rows=_has_rows(model) if has_content else _NO_MASK,
        text=_table(model, text),
        catalogue=_table(model, catalogue),
        projections=_array(torch.cat(projections)),
        neighbours=_table(
            model, model.statistics["neighbour_inputs"] if "neighbours" in model.widths else None
        ),
    )


def _sequence_tables(model: TwoTowerNetwork) -> SequenceTables:
    sequence = model.sequence
    assert sequence is not None and model.in_sequence is not None
    block = cast(Any, sequence.block)
    width = model.widths["sequence"]
    projection = model.from_catalogue
    norms = block.to_attention[0], block.feed_forward[0], sequence.last
    queries, keys, values = _layer(block.to_attention[1]).split(width, dim=1)
    return SequenceTables(
        free=_array(model.in_sequence.weight),
        has_rows=_NO_MASK if projection is None else _has_rows(model),
        catalogue=_table(model, model.catalogue_vectors),
        from_catalogue=_array(torch.zeros(0, width) if projection is None else projection[:, -width:]),
        events=_array(sequence.events),
        verdicts=_array(sequence.verdicts),
        gaps=_array(sequence.gaps),
        by_rows=_array(sequence.by_rows),
        by_time=_array(sequence.by_time),
        norms=_array(torch.stack([torch.stack([norm.weight, norm.bias]) for norm in norms])),
        queries=_array(queries),
        keys=_array(keys[:-1].T.unflatten(0, (HEADS, -1))),  # a softmax is blind to their bias
        values=_array(values.unflatten(1, (HEADS, -1)).transpose(0, 1)),
        attended=_array(_layer(block.from_attention[0])),
        widened=_array(_layer(block.feed_forward[1])),
        narrowed=_array(_layer(block.feed_forward[3])),
    )


def _layer(linear: nn.Linear) -> Tensor:
    return torch.cat([linear.weight.T, linear.bias[None]])


def _has_rows(model: TwoTowerNetwork) -> np.ndarray:
    return _array(model.statistics["has_rows"]) if model.config.scores_cold_items else _NO_MASK


def _table(model: TwoTowerNetwork, table: Tensor | None) -> np.ndarray:
    return np.zeros((model.sizes.items, 0), np.float32) if table is None else _array(table)


def _array(values: Tensor) -> np.ndarray:
    """A contiguous tensor is not copied."""
    values = values.detach().contiguous()
    return (values.view(torch.int16) if values.dtype == torch.bfloat16 else values).numpy()
