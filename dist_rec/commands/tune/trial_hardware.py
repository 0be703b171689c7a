"""What `tune` and `compare` reserve for a model's trials."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dist_rec.commands.hardware import on_a_cluster
from dist_rec.config import DeviceOptions, TuneConfig
from dist_rec.data.prepared import Sizes
from dist_rec.distributed.cluster import (
    Nodes,
    Options,
    Placement,
    cluster_nodes,
    connected,
    place,
    sharing_gpus,
    without_gpus,
)
from dist_rec.models import model_class

# At 7 KB an item and 2 KB a user, the tables of such data take under 1 GB: a quarter of a 16 GB GPU has
# room for them, a CUDA context and a batch. If that proves wrong, the search goes on with whole GPUs.
_SMALL_ITEMS = 50_000
_SMALL_USERS = 200_000
_SMALL_ROWS = 2_000_000
_HEAD_ITEMS = 10_000  # a model with a weight for each pair of items then needs about 1 GB


def starts_here(name: str, sizes: Sizes, workers: int) -> bool:
    """Whether a search begins in the command's own process, since it may end before Ray would have started.

    A model that is fitted on the CPU has a single epoch, so it has no use for ASHA.
    """
    return not model_class(name).fits_on_gpu and _is_small(sizes) and workers == 1 and not on_a_cluster()


@contextmanager
def ray_if_needed(options: DeviceOptions, names: Sequence[str], workers: int) -> Iterator[None]:
    """Connect if one of the models needs Ray on any data. Workers that cannot be placed are refused."""
    if all(starts_here(name, Sizes(), workers) for name in names):
        yield
        return
    with connected():
        for name in names:
            place(hardware_for(options, name, Sizes(), workers), workers, cluster_nodes())
        yield


def hardware_for(options: Options, name: str, sizes: Sizes, workers: int) -> Options:
    """The options for one run of the model, which reserve no GPU if it is fitted on the CPU."""
    if model_class(name).fits_on_gpu:
        return options
    return without_gpus(options, cluster_nodes() if on_a_cluster() else [], workers, _fits_head(sizes))


def place_trials(
    config: TuneConfig, sizes: Sizes, nodes: list[Nodes], trials: int, may_share: bool
) -> Placement:
    """Size the workers of `trials` trials that run at once."""
    wanted = trials * config.workers
    if not model_class(config.name).fits_on_gpu:
        config = without_gpus(config, nodes, wanted, _fits_head(sizes))
    elif may_share and _is_small(sizes) and config.workers == 1:
        config = sharing_gpus(config, nodes, wanted)
    return place(config, config.workers, nodes, wanted)


def _is_small(sizes: Sizes) -> bool:
    return sizes.items <= _SMALL_ITEMS and sizes.users <= _SMALL_USERS and sizes.rows <= _SMALL_ROWS


def _fits_head(sizes: Sizes) -> bool:
    return _is_small(sizes) and sizes.items <= _HEAD_ITEMS
