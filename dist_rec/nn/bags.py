"""Each user's items as the flat tensors that `embedding_bag` takes."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_rec.core.ragged import Ragged


class ItemBags(NamedTuple):
    """The non-zero cells of a users x items matrix."""

    users: Tensor
    items: Tensor
    starts: Tensor  # where each user's cells begin

    @classmethod
    def of(cls, lists: Ragged) -> "ItemBags":
        arrays = lists.owners, lists.values, lists.offsets[:-1]
        return cls(*(torch.from_numpy(array.astype(np.int64)) for array in arrays))

    def places(self, width: int) -> Tensor:
        """The cells' places in the flattened matrix."""
        return self.users * width + self.items

    def cells_of(self, matrix: Tensor) -> Tensor:
        return matrix.flatten().index_select(0, self.places(matrix.shape[1]))
