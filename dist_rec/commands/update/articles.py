"""Adding articles to a saved model, and changing known ones, without training."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_rec.config import DataOptions
from dist_rec.core.observer import Observer
from dist_rec.core.ragged import Ragged, one_chunk
from dist_rec.data.articles.prepare.shards import load_articles
from dist_rec.data.catalogue.prepare.changes import with_entries
from dist_rec.data.catalogue.prepare.entries import article_entries
from dist_rec.data.catalogue.table import Catalogue
from dist_rec.data.read.columns import ARTICLES
from dist_rec.data.read.tables import Reader
from dist_rec.data.read.workspace import workspace
from dist_rec.models.article_scoring import ArticleModel, NewArticles
from dist_rec.models.bundle import CPU, Bundle
from dist_rec.models.first_stage import stored_corpus
from dist_rec.models.stored_items import item_arrays
from dist_rec.parallel.array_writing import Values, write_arrays
from dist_rec.parallel.row_blocks import shared_blocks
from dist_rec.parallel.world import World
from dist_rec.recommend.newcomers import sentences_for
from dist_rec.storage.schemas import VersionManifest
from dist_rec.storage.spilling import joined
from dist_rec.storage.storage import Location
from dist_rec.training.corpus_files import write_corpus


def write_with_articles(
    bundle: Bundle,
    files: Sequence[Location],
    options: DataOptions,
    draft: Location,
    world: World,
    observer: Observer,
) -> VersionManifest | None:
    """Write the model with these articles to `draft` and return its manifest, or None if nothing changes."""
    added, given, catalogue = _read(bundle, files, options, observer)
    model = cast(ArticleModel, bundle.model(world.device))

    def sentences(texts: pa.Array) -> np.ndarray | None:
        return sentences_for(bundle, texts, world.device) if model.reads_sentences else None

    corpus = stored_corpus(bundle.stored("articles"))
    numbers, known = _whole_texts(bundle, corpus, given, catalogue, options, observer)
    is_changed = ~_are_equal(bundle.vocabulary.encode(known), corpus.take(numbers))
    if len(numbers):
        is_changed |= model.has_other_sentences(numbers, known, sentences(known))
    rewritten = numbers[is_changed]
    observer.on_message(
        f"{len(added):,} articles are new, and {len(given):,} are known already, "
        f"of which {len(rewritten):,} have another text"
    )
    if not len(rewritten) and catalogue.table.equals(bundle.catalogue.table):
        observer.on_message("the model has all these articles already, so nothing changes")
        return None
    texts = pa.concat_arrays([known.filter(is_changed), added.cast(known.type)])
    tokens = bundle.vocabulary.encode(texts)
    if wordless := int((tokens.lengths == 0).sum()):
        observer.on_message(f"warning: {wordless:,} of the new articles have no word that the model knows")
    grown = _with_texts(corpus, np.concatenate([rewritten, np.arange(len(corpus), len(catalogue))]), tokens)
    new = NewArticles(grown, catalogue, texts, sentences(texts), rewritten, corpus.take(rewritten))
    model.sizes = replace(model.sizes, items=len(catalogue))
    model.add_articles(new)
    update = {"new_articles": len(added), "rewritten_articles": len(rewritten)}
    return _write(bundle, model, new, draft) | {"model_version": draft.name, "update": update}


def _with_texts(corpus: Ragged, numbers: np.ndarray, tokens: Ragged) -> Ragged:
    """Return the corpus with these word ids for the numbered articles, which may go on past its end."""

    def block(rows: slice) -> list[np.ndarray]:
        kept = corpus.take(np.arange(rows.start, min(rows.stop, len(corpus))))
        within = np.flatnonzero((rows.start <= numbers) & (numbers < rows.stop))
        order = np.arange(rows.stop - rows.start)
        order[numbers[within] - rows.start] = len(kept) + np.arange(len(within))
        texts = kept.followed_by(tokens.take(within)).take(order)
        return [texts.values.astype(np.int32), texts.lengths]

    count = max(len(corpus), numbers.max(initial=0) + 1)
    return Ragged.from_lengths(*joined(shared_blocks(count, block)))


def _read(
    bundle: Bundle, files: Sequence[Location], options: DataOptions, observer: Observer
) -> tuple[pa.Array, pa.Table, Catalogue]:
    """Return the new articles' texts, what the files have of the known ones, and the catalogue of all."""
    known = bundle.catalogue
    warnings: list[str] = []
    with workspace() as work:
        reader = Reader(work, options, bundle.headers)
        work.append("known", pa.table({"article_id": known.ids, "number": np.arange(len(known))}))
        reader.known["article_id"] = "SELECT article_id FROM known"
        load_articles(reader, files, ARTICLES, options.article_text)
        new = work.table(
            "SELECT article_id, text FROM articles ANTI JOIN known USING (article_id) ORDER BY article"
        )
        given = work.table(
            """SELECT number, text, has_title, has_abstract FROM articles JOIN known USING (article_id)
            JOIN (SELECT article_id, count(title) > 0 AS has_title, count(abstract) > 0 AS has_abstract
                  FROM articles_raw GROUP BY article_id) USING (article_id) ORDER BY number"""
        )
        entries = article_entries(work, files, options, warnings, bundle.headers, known.ids)
        catalogue = with_entries(work, known, one_chunk(new["article_id"]), entries, options, warnings)
    for note in *reader.notes, *(f"warning: {warning}" for warning in warnings):
        observer.on_message(note)
    return one_chunk(new["text"]), given, catalogue


def _whole_texts(
    bundle: Bundle,
    corpus: Ragged,
    given: pa.Table,
    catalogue: Catalogue,
    options: DataOptions,
    observer: Observer,
) -> tuple[np.ndarray, pa.Array]:
    """Return the numbers and texts of the known articles that the files give a whole text for.

    A model keeps the titles but not the abstracts, so a title alone must not replace a longer text.
    """
    numbers = given["number"].to_numpy()
    texts = one_chunk(given["text"]).cast(pa.string())
    is_whole = pc.not_equal(texts, "").to_numpy(zero_copy_only=False)
    if options.article_text == "both":
        had_title_alone = _are_equal(
            bundle.vocabulary.encode(_titles(bundle.catalogue, numbers)), corpus.take(numbers)
        )
        is_whole = is_whole & (given["has_abstract"].to_numpy() | had_title_alone)
        titled = pc.utf8_ltrim(pc.binary_join_element_wise(_titles(catalogue, numbers), texts, "\n"), "\n")
        texts = pc.if_else(one_chunk(given["has_title"]), texts, titled)
    if kept := int((~is_whole).sum()):
        observer.on_message(f"{kept:,} known articles come without their abstract, and so keep their text")
    return numbers[is_whole], texts.filter(is_whole)


def _titles(catalogue: Catalogue, numbers: np.ndarray) -> pa.Array:
    if not catalogue.has("title"):
        return pa.repeat("", len(numbers))
    return catalogue.column("title").take(numbers).cast(pa.string()).fill_null("")


def _are_equal(one: Ragged, other: Ragged) -> np.ndarray:
    return np.array([np.array_equal(one[number], other[number]) for number in range(len(one))], bool)


def _write(bundle: Bundle, model: ArticleModel, new: NewArticles, draft: Location) -> VersionManifest:
    """Write the files, and return the manifest with their checksums and sizes."""
    items, count = bundle.table("items"), len(new.corpus)
    columns = [
        new.catalogue.ids,
        *(np.pad(column.to_numpy(), (0, count - len(items))) for column in items.columns[1:]),
    ]
    items = pa.table(columns, items.column_names).cast(items.schema)
    catalogue = new.catalogue.table if "catalogue" in bundle.data else None
    folders: dict[str, Mapping[str, Values]] = {
        "items": item_arrays(items, catalogue, bundle.items),
        "weights": model.tensors(),
    }
    checksums = {
        name: write_arrays(draft / name, World(CPU), arrays, earlier=bundle.stored(name)).checksum
        for name, arrays in folders.items()
    }
    (draft / "vocabulary.parquet").write_table(bundle.table("vocabulary"))
    for split in "valid", "test":
        for part in bundle.shards(split).parts:
            (bundle.version.folder / split / part.name).share_to(draft / split / part.name)
    stage = model.first_stage(new.corpus, is_coded=True)
    return bundle.manifest | {
        "arrays": checksums | write_corpus(draft, model, new.corpus, stage, World(CPU)),
        "sizes": asdict(model.sizes),
        "shards": {split: bundle.manifest["shards"][split] for split in ("valid", "test")},
    }
