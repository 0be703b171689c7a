"""Adding articles to a saved model, without training."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import pyarrow as pa

from dist_rec.config import DataOptions
from dist_rec.data.catalogue import Catalogue
from dist_rec.data.matrices import read_corpus
from dist_rec.data.prepare.articles.shards import load_articles
from dist_rec.data.prepare.catalogue import article_entries
from dist_rec.data.prepare.catalogue_changes import with_entries
from dist_rec.data.prepared import vector_column
from dist_rec.data.ragged import one_chunk
from dist_rec.data.read.columns import ARTICLES
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.data.shards import write_part
from dist_rec.io.manifest import VERSIONS
from dist_rec.io.storage import Location
from dist_rec.io.tensors import write_tensors
from dist_rec.models.article_scoring import ArticleModel, NewArticles
from dist_rec.observer import Observer
from dist_rec.serving.bundle import Bundle
from dist_rec.serving.newcomers import sentences_for
from dist_rec.training.world import World

_SHARD_ARTICLES = 2**15


def write_with_articles(
    bundle: Bundle,
    files: Sequence[Location],
    options: DataOptions,
    draft: Location,
    world: World,
    observer: Observer,
) -> dict[str, Any] | None:
    """Write the model with these articles to `draft` and return its manifest, or None if nothing changes."""
    texts, catalogue = _read(bundle, files, options, observer)
    if catalogue.table.equals(bundle.catalogue.table):
        observer.on_message("the model has all these articles already, so nothing changes")
        return None
    model, tokens = cast(ArticleModel, bundle.model(world.device)), bundle.vocabulary.encode(texts)
    if wordless := int((tokens.lengths == 0).sum()):
        observer.on_message(f"warning: {wordless:,} of the new articles have no word that the model knows")
    sentences = sentences_for(bundle, texts, world.device) if model.reads_sentences else None
    corpus = read_corpus(bundle.shards("articles")).followed_by(tokens)
    new = NewArticles(corpus, catalogue, texts, sentences, np.zeros(0, int), corpus.take(np.zeros(0, int)))
    model.sizes = replace(model.sizes, items=len(catalogue))
    model.add_articles(new)
    changed = {
        "version": VERSIONS["model"],
        "metrics": bundle.metrics,
        "update": {"new_articles": len(texts)},
    }
    return bundle.manifest | _write(bundle, model, new, draft) | changed


def _read(
    bundle: Bundle, files: Sequence[Location], options: DataOptions, observer: Observer
) -> tuple[pa.Array, Catalogue]:
    """The new articles' texts, and the catalogue of all."""
    known, warnings = bundle.catalogue, list[str]()
    with workspace() as work:
        reader = Reader(work, options, bundle.headers)
        work.append("known", pa.table({"article_id": known.ids}))
        reader.known["article_id"] = "SELECT article_id FROM known"
        given = load_articles(reader, files, ARTICLES, options.article_text)["articles"]
        new = work.table(
            "SELECT article_id, text FROM articles ANTI JOIN known USING (article_id) ORDER BY article"
        )
        entries = article_entries(work, files, options, warnings, bundle.headers, known.ids)
        catalogue = with_entries(work, known, one_chunk(new["article_id"]), entries, options, warnings)
    for note in *reader.notes, *(f"warning: {warning}" for warning in warnings):
        observer.on_message(note)
    observer.on_message(f"{len(new):,} articles are new, and {given - len(new):,} are known already")
    return one_chunk(new["text"]), catalogue


def _write(bundle: Bundle, model: ArticleModel, new: NewArticles, draft: Location) -> dict[str, Any]:
    """Returns what changes in the manifest."""
    items, count = bundle.table("items"), len(new.corpus)
    columns = [
        new.catalogue.ids,
        *(np.pad(column.to_numpy(), (0, count - len(items))) for column in items.columns[1:]),
    ]
    (draft / "items.parquet").write_table(pa.table(columns, items.column_names).cast(items.schema))
    if "catalogue" in bundle.manifest["data"]:
        (draft / "catalogue.parquet").write_table(new.catalogue.table)
    (draft / "vocabulary.parquet").write_table(bundle.table("vocabulary"))
    for split in "valid", "test":
        for part in bundle.shards(split).parts:
            (bundle.version.folder / split / part.name).copy_to(draft / split / part.name)
    articles, parts = pa.table({"tokens": new.corpus.to_arrow(pa.int32())}), []
    if (vectors := model.embedding(new.corpus)) is not None:
        articles = articles.append_column("vector", vector_column(vectors))
    for number, start in enumerate(range(0, count, _SHARD_ARTICLES)):
        shard = articles.slice(start, _SHARD_ARTICLES)
        parts.append(write_part(draft / "articles", f"part-00000-{number:05d}.parquet", shard))
    return {
        "weights": write_tensors(draft / "weights.safetensors", model.tensors()),
        "sizes": asdict(model.sizes),
        "shards": bundle.manifest["shards"] | {"articles": parts},
    }
