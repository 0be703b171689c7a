"""Opening the index that a command or a caller asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dist_rec.core.devices import has_room
from dist_rec.core.ragged import Ragged
from dist_rec.kernels.compiled import HAS_NUMBA
from dist_rec.parallel.world import World
from dist_rec.search.approximate import FEWEST_ITEMS, KINDS, ApproximateIndex, build_approximate
from dist_rec.search.backends import build_index
from dist_rec.search.faiss_index import faiss_device, faiss_library
from dist_rec.search.ranking import Index
from dist_rec.search.shortlist_index import ShortlistIndex, index_arrays, is_worth_an_index
from dist_rec.storage.storage import Location

SAMPLE_QUERIES = 2048
Sample = Callable[[], tuple[np.ndarray, Ragged]]  # typical queries, with what each leaves out


@dataclass
class Searching:
    backend: str
    recall: float
    k: int
    device: torch.device
    kept_in: Location | None = None  # where one worker leaves an approximate index for the others
    facts: dict[str, Any] = field(default_factory=dict)  # of the last index that was opened

    @property
    def approximate(self) -> bool:
        return self.backend in KINDS

    def open(
        self, vectors: np.ndarray, sample: Sample, stored: Mapping[str, np.ndarray] | None = None
    ) -> Index:
        """Return the one index of these vectors, which serves every filter. A model may have `stored` one."""
        if self.approximate and len(vectors) >= FEWEST_ITEMS:
            return self._approximate(vectors, sample)
        if self._takes_shortlists(vectors, stored is not None):
            arrays = stored or index_arrays(vectors, *sample(), self.k, World(torch.device("cpu")))
            shortlisting = ShortlistIndex(arrays, vectors, self.recall, self.device)
            self.facts = shortlisting.facts
            return shortlisting
        index, where = build_index(torch.from_numpy(vectors), self.backend, self.device)
        self.facts = {"vectors": len(vectors), "searched_by": where}
        return index

    def _takes_shortlists(self, vectors: np.ndarray, is_stored: bool) -> bool:
        """A GPU that holds the vectors searches them quickly. Only an export repays coding them now."""
        if self.backend != "auto" or (self.device.type == "cuda" and has_room(self.device, vectors.nbytes)):
            return False
        return HAS_NUMBA if is_stored else bool(self.kept_in) and is_worth_an_index(*vectors.shape)

    def _approximate(self, items: np.ndarray, sample: Sample) -> Index:
        faiss = faiss_library()
        faiss.omp_set_num_threads(torch.get_num_threads())
        if self.kept_in and (self.kept_in / "index.json").exists():
            self.facts = (self.kept_in / "index.json").read_json()
            with (self.kept_in / "index.faiss").on_disk() as path:
                built = faiss.read_index(path)
        else:
            queries, excluded = sample()
            # An index suits the queries that shaped it better than any others, so those cannot measure it.
            built = build_approximate(self.backend, items, queries[len(queries) > 1 :: 2])
            measuring = np.arange(0, len(queries), 2)
            index = ApproximateIndex(built, items)
            recall = index.calibrate(queries[measuring], self.k, excluded.take(measuring), self.recall)
            self.facts = {"vectors": len(items), "searched_by": self.backend, "effort": index.effort}
            self.facts |= {"settings": index.settings, "k": self.k, "recall": recall, "target": self.recall}
            if self.kept_in:
                write_index(self.kept_in / "index.faiss", built)
                (self.kept_in / "index.json").write_json(self.facts)
        return ApproximateIndex(built, items, self.facts["effort"], faiss_device(self.device))


def own_rows(vectors: np.ndarray) -> tuple[np.ndarray, Ragged]:
    """Return a sample of an index's own vectors as queries, each of which leaves itself out."""
    rows = np.sort(np.random.default_rng(0).permutation(len(vectors))[:SAMPLE_QUERIES])
    return vectors[rows], Ragged.singles(rows)


def write_index(file: Location, index: Any) -> None:
    faiss = faiss_library()
    with file.writing() as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))


def described(facts: dict[str, Any]) -> str:
    if not facts:
        return "no index was searched"
    line = f"searched {facts['vectors']:,} vectors with {facts['searched_by']}"
    if "recall" not in facts:
        return f"{line}, exactly"
    settings = ", ".join(f"{key}={value}" for key, value in facts["settings"].items())
    measured = f"recall@{facts['k']} {facts['recall']:.3f} on a sample"
    short = ", which it missed; give index=exact" if facts["recall"] < facts["target"] else ""
    return f"{line} ({settings}): {measured}, for a target of {facts['target']:g}{short}"
