"""The sentence vector of each item's catalogue entry, for data that is prepared with `encoder=`."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dist_rec.core.errors import DistRecError
from dist_rec.data.catalogue.prepare.changes import has_same_table
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.prepare.staging import Staging
from dist_rec.data.prepared import CATALOGUE_SENTENCES, Sizes, vector_column
from dist_rec.data.text.sentences import BLOCK_TEXTS, sentence_vectors
from dist_rec.storage.steps import Resources, Steps

_STEP_TEXTS = 8 * BLOCK_TEXTS  # each step reads the whole catalogue


def with_catalogue_sentences(steps: Steps, staging: Staging, body: dict[str, Any]) -> dict[str, Any]:
    """Add them to a folder of reviews, and to the `body` of its manifest."""
    encoder, sizes = staging.options.encoder, Sizes(**body["sizes"])
    if not encoder:
        return body
    if not {"text", "category", "list"} & set(body.get("catalogue", {}).values()):
        if not sizes.words:
            raise DistRecError(
                f"encoder={encoder} needs review text or a catalogue with text, and the data has neither"
            )
        return body
    earlier = staging.earlier
    if (
        earlier
        and CATALOGUE_SENTENCES in earlier.manifest
        and has_same_table(earlier.folder, staging.result, "catalogue")
    ):
        file = staging.result / f"{CATALOGUE_SENTENCES}.parquet"
        (earlier.folder / file.name).share_to(file)
        digest = file.digest()
    else:
        starts = range(0, sizes.items + sizes.items_without_rows, _STEP_TEXTS)
        steps.each("encoding the catalogue", partial(_fill_cache, staging), starts, on_device=True)
        digest = steps.once("storing the catalogue's vectors", partial(_write, staging), on_device=True)
    return body | {CATALOGUE_SENTENCES: True, "digests": [*body["digests"], digest]}


def _vectors(staging: Staging, items: slice, resources: Resources) -> np.ndarray:
    assert staging.options.encoder
    texts = Catalogue((staging.result / "catalogue.parquet").read_table()[items]).texts()
    return sentence_vectors(staging.options.encoder, texts, resources.device, staging.sentence_cache)


def _fill_cache(staging: Staging, start: int, resources: Resources) -> None:
    _vectors(staging, slice(start, start + _STEP_TEXTS), resources)


def _write(staging: Staging, resources: Resources) -> str:
    vectors = _vectors(staging, slice(None), resources).astype(np.float16)
    file = staging.result / f"{CATALOGUE_SENTENCES}.parquet"
    file.write_table(pa.table({"sentence": vector_column(vectors)}))
    return file.digest()
