"""Charging a run's costs to its parts: counted on the pretend GPU, or timed on any real device."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass
from time import perf_counter, process_time, thread_time
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.run_parts import Function, Part, part_for
from benchmarks.timing import synchronise

_LARGE_BYTES = 2**16
_SKIPPED_CELLS = 2**24


@dataclass(frozen=True)
class Assumptions:
    """The GPU's rates are half of an H100 SXM's peaks, and the links' are half of their rated speed."""

    epochs: int = 28  # the most that `tafa_next` trains for by default
    memory_gb_s: float = 1675
    bf16_tflop_s: float = 494
    fp32_tflop_s: float = 33.5
    shortest_op_us: float = 2
    launch_us: float = 5  # beyond what an operator is measured to cost the host
    copy_gb_s: float = 5  # between the GPU and host memory that is not pinned
    reader_cores: int = 8  # for each GPU, to decode Parquet and for the kernels that run on threads
    node_gpus: int = 8
    in_node_gb_s: float = 225  # NVLink
    between_nodes_gb_s: float = 25  # 400 Gbit/s for each GPU
    collective_us: float = 50
    start_s: float = 5
    ray_start_s: float = 20


@dataclass
class Cost:
    host: float = 0  # seconds
    copies: float = 0  # seconds
    operators: float = 0
    gpu: float = 0  # seconds
    fast_gpu: float = 0  # the same, if float32 products were as fast as bf16
    collectives: float = 0
    exchanged: float = 0  # bytes

    def plus(self, other: "Cost", times: float = 1) -> "Cost":
        return Cost(*(a + times * b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Meter:
    """Knows which part the main thread is in. Its `host` costs are wall-clock seconds."""

    def __init__(self) -> None:
        self.costs: dict[Part | None, Cost] = defaultdict(Cost)
        self.part: Part | None = None
        self._last = self.clock()

    def clock(self) -> float:
        synchronise()
        return perf_counter()

    def _switch(self, part: Part | None) -> None:
        now = self.clock()
        self.costs[self.part].host += now - self._last
        self.part, self._last = part, now

    @contextmanager
    def inside(self, function: Function) -> Iterator[None]:
        outer = self.part
        self._switch(part_for(function, outer))
        try:
            yield
        finally:
            self._switch(outer)

    def _wrapped(self, function: Function) -> Callable[..., Any]:
        plain = getattr(*function)

        def call(*arguments: Any, **keywords: Any) -> Any:
            with self.inside(function):
                return plain(*arguments, **keywords)

        def generate(*arguments: Any, **keywords: Any) -> Iterator[Any]:
            values = plain(*arguments, **keywords)
            while True:
                with self.inside(function):
                    value = next(values, None)
                if value is None:
                    return
                yield value

        return generate if inspect.isgeneratorfunction(plain) else call

    @contextmanager
    def watching(self, functions: Iterable[Function]) -> Iterator[None]:
        with ExitStack() as stack:
            for function in set(functions):
                stack.enter_context(patch.object(*function, self._wrapped(function)))
            yield


class CountingMeter(Meter, TorchDispatchMode):
    """The host's CPU time is measured outside the pretend GPU's operators, which are priced instead."""

    def __init__(self, assumed: Assumptions, counts: Any) -> None:
        self.assumed = assumed
        self.counts = counts
        self._pretending = 0.0  # CPU seconds of the main thread
        self._held: dict[int, torch.UntypedStorage] = {}
        Meter.__init__(self)
        TorchDispatchMode.__init__(self)

    def clock(self) -> float:
        main = thread_time()
        return main - self._pretending + (process_time() - main) / self.assumed.reader_cores

    def _counted(self) -> tuple[int, ...]:
        counts = self.counts
        return (
            counts.ops.total(),
            counts.bytes_read + counts.bytes_written,
            counts.flops,
            counts.bytes_to_device,
        )

    def _hold(self, made: list[Any]) -> None:
        """Freeing the memory behind a pretend tensor is no work of a real host's, so it must happen here."""
        storages = [tensor.host.untyped_storage() for tensor in made if tensor.is_cuda]
        self._held |= {id(storage): storage for storage in storages if storage.nbytes() >= _LARGE_BYTES}
        self._held = {
            key: storage
            for key, storage in self._held.items()
            if torch._C._storage_Use_Count(storage._cdata) > 1
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, before = thread_time(), self._counted()
        result = func(*args, **(kwargs or {}))
        given, made = (
            [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)] for tree in (args, result)
        )
        if not any(tensor.is_cuda for tensor in given + made):
            return result
        assumed, cost = self.assumed, self.costs[self.part]
        ops, traffic, flops, copied = (now - then for now, then in zip(self._counted(), before, strict=True))
        copied += sum(tensor.nbytes for tensor in made if tensor.is_cpu)
        cost.operators += ops
        cost.copies += copied / assumed.copy_gb_s / 1e9
        least = max(ops * assumed.shortest_op_us / 1e6, traffic / assumed.memory_gb_s / 1e9)
        is_half = bool(given) and given[-1].dtype == torch.bfloat16
        cost.gpu += max(least, flops / (assumed.bf16_tflop_s if is_half else assumed.fp32_tflop_s) / 1e12)
        cost.fast_gpu += max(least, flops / assumed.bf16_tflop_s / 1e12)
        if func.namespace == "c10d":
            sides = [sum(leaf.nbytes for leaf in tree_leaves(side) if torch.is_tensor(leaf)) for side in args]
            cost.collectives += 1
            cost.exchanged += max(sides) * (2 if "allreduce" in func.name() else 1)
        self._hold(made)
        self._pretending += thread_time() - start
        return result


class SkippingLargeOperators(TorchDispatchMode):
    """Beneath a `CountingMeter`, it spares the CPU products and large arithmetic. Their results are wrong.

    That changes no count of work whose shapes do not depend on any float.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if any(tensor.is_cuda for tensor in given):
            return NotImplemented  # the pretend GPU comes back with the tensors behind these
        is_large = func is torch.ops.aten.mm.default or any(t.numel() >= _SKIPPED_CELLS for t in given)
        if not is_large or func.is_view or func.namespace != "aten" or not torch.is_tensor(args[0]):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            written = kwargs.get("out", args[0])
            return written if written.is_floating_point() else func(*args, **kwargs)
        shapes, options = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        made = func(*shapes, **options | ({"device": "meta"} if "device" in options else {}))
        if not (torch.is_tensor(made) and made.is_floating_point()):
            return func(*args, **kwargs)
        # Memory that is never written takes none.
        return (torch.empty_like if made.numel() >= _SKIPPED_CELLS else torch.ones_like)(made, device="cpu")


class OnThisThread(Executor):
    """In place of a pool of threads, so that a meter sees the work."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(work(*arguments, **keywords))
        return future
