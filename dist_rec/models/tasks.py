"""The task that trains each class of model. Only training imports this, so serving loads no task."""

from dist_rec.models.article_scoring import ArticleModel
from dist_rec.models.base import Model
from dist_rec.models.item_scoring import HistoryModel, VectorModel
from dist_rec.models.polar_hybrid.model import PolarHybrid
from dist_rec.models.polar_hybrid.task import PolarHybridTask
from dist_rec.models.tafa.model import Tafa
from dist_rec.models.tafa.task import TafaTask
from dist_rec.models.tafa_next.model import TafaNext
from dist_rec.models.tafa_next.task import TafaNextTask
from dist_rec.training.article_task import ArticleTask
from dist_rec.training.item_task import HistoryTask
from dist_rec.training.task import Task
from dist_rec.training.vector_task import VectorTask

TASKS: dict[type[Model], type[Task]] = {
    TafaNext: TafaNextTask,
    Tafa: TafaTask,
    PolarHybrid: PolarHybridTask,
    VectorModel: VectorTask,
    HistoryModel: HistoryTask,
    ArticleModel: ArticleTask,
}


def task_class(model: type[Model]) -> type[Task]:
    """Return the model's own task, or else that of its nearest base class."""
    return next(TASKS[base] for base in model.__mro__ if base in TASKS)
