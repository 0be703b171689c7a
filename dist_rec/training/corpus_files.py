"""Writing the articles of a saved model. Training and `update` both do."""

from dist_rec.core.ragged import Ragged
from dist_rec.models.article_scoring import ArticleModel
from dist_rec.models.first_stage import FirstStage
from dist_rec.parallel.array_writing import write_arrays
from dist_rec.parallel.partition import Partition
from dist_rec.parallel.world import World
from dist_rec.search.shortlist_index import INDEX_FOLDER
from dist_rec.storage.storage import Location


def write_corpus(
    draft: Location, model: ArticleModel, corpus: Ragged, stage: FirstStage, world: World
) -> dict[str, str]:
    """Return the checksum of each folder. Every rank has all the arrays, and writes a range of each."""
    arrays = {"tokens": corpus.values, "offsets": corpus.offsets} | model.corpus_arrays(corpus)
    if stage.vectors is not None:
        arrays["vectors"] = stage.vectors
    own = {
        name: array[Partition(len(array), world.rank, world.size).own]
        for name, array in arrays.items()
        if array.ndim
    }
    whole = {name: array for name, array in arrays.items() if name not in own}
    folders = {"articles": write_arrays(draft / "articles", world, whole, own)}
    if stage.codes:
        folders[INDEX_FOLDER] = write_arrays(draft / INDEX_FOLDER, world, stage.codes)
    return {name: stored.checksum for name, stored in folders.items()}
