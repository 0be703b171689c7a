"""The named parts of a model's user and item vectors."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class VectorLayout:
    """Each part's width, in the order of the columns.

    A bias is a part that is the same for every user, or for every item. It adds to a score, but says
    nothing of which users or items are alike.
    """

    widths: dict[str, int]
    biases: tuple[str, ...] = ()

    @classmethod
    def with_bias(cls, width: int, bias: str = "bias") -> "VectorLayout":
        return cls({"learned": width, bias: 1}, (bias,))

    def columns(self, part: str) -> slice:
        names = list(self.widths)
        start = sum(self.widths[name] for name in names[: names.index(part)])
        return slice(start, start + self.widths[part])

    @property
    def taste_columns(self) -> np.ndarray:
        """The columns of every part that is no bias."""
        is_taste = [name not in self.biases for name in self.widths]
        return np.flatnonzero(np.repeat(is_taste, list(self.widths.values())))
