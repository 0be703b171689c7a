"""Choosing a device, and getting batches to it without making it wait."""

from collections.abc import Callable, Iterable, Iterator
from threading import Lock
from typing import Any, TypeVar

import numpy as np
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.core.threads import ahead

T = TypeVar("T")
Values = Any  # an array on the host, or a tensor on a device
_AHEAD = 3


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, list | tuple):
        parts = [map_tensors(change, part) for part in tree]
        return type(tree)(*parts) if hasattr(tree, "_fields") else type(tree)(parts)
    return tree


def moved_to(device: torch.device, tree: T) -> T:
    return map_tensors(lambda tensor: tensor.to(device), tree)


def use_device(device: torch.device) -> None:
    """Each thread has its own current GPU. Left at 0, pinning would open a context on another rank's."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def on_device(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """For a GPU, a thread builds and pins the next batches, so their copies do not block the host.

    On a CPU such a thread would only take a core from the model.
    """
    if device.type == "cpu":
        yield from batches
        return
    pinned = (map_tensors(torch.Tensor.pin_memory, batch) for batch in batches)
    for batch in drawn_ahead(pinned, device, _AHEAD):
        yield map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def drawn_ahead(items: Iterable[T], device: torch.device, depth: int = 1) -> Iterator[T]:
    """For a GPU, a thread draws the next items while this one is in use. It must make no collective."""
    if device.type == "cpu":
        return iter(items)
    return ahead(iter(items), depth, start=lambda: use_device(device))


def copy_to_device(device: torch.device, *arrays: np.ndarray) -> list[torch.Tensor]:
    """The arrays as float32 or int32 tensors, in one copy that does not block the host."""
    sizes = [array.size for array in arrays]
    staged = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
    floating = [array.dtype.kind == "f" for array in arrays]
    for part, array, is_float in zip(staged.split(sizes), arrays, floating, strict=True):
        part.numpy().view(np.float32 if is_float else np.int32)[:] = array.ravel()
    parts = staged.to(device, non_blocking=True).split(sizes)
    return [
        (part.view(torch.float32) if is_float else part).view(array.shape)
        for part, array, is_float in zip(parts, arrays, floating, strict=True)
    ]


def copy_to_host(*tensors: torch.Tensor) -> list[np.ndarray]:
    """The tensors as arrays, in one copy and so with one sync. Wider types go first, to stay aligned."""
    if tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    raw = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    parts = torch.cat(raw).cpu().split([len(part) for part in raw])
    return [
        part.view(tensor.dtype).view(tensor.shape).numpy()
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def on_side_stream(device: torch.device, work: Callable[[], T]) -> Callable[[], T]:
    """Prepare `work` for another thread. On a GPU it follows what is queued now, and holds up nothing later.

    The tensors that it reads must live until it has ended.
    """
    if device.type == "cpu":
        return work
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))

    def on_stream() -> T:
        use_device(device)
        with torch.cuda.stream(stream):
            return work()

    return on_stream


def seeded(generator: torch.Generator, *counters: int) -> torch.Generator:
    """Draws that depend on these counters alone are the same in a resumed run as in an unbroken one."""
    return generator.manual_seed(int(np.random.SeedSequence(counters).generate_state(1)[0]))


def local_device(name: str) -> torch.device:
    """The device that `device=` means in this process."""
    if name == "cuda" and not torch.cuda.is_available():
        raise DistRecError(
            "device=cuda, but torch finds no GPU here; use device=cpu or a CUDA build of torch"
        )
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def has_room(device: torch.device, size: int) -> bool:
    """Whether so many bytes leave half of a GPU's free memory to work in. The host is taken to have room."""
    if device.type == "cpu":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return size <= (torch.cuda.mem_get_info(device)[0] + cached) // 2


def uses_bf16(precision: str, device: torch.device, also_on_cpu: bool = False) -> bool:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = also_on_cpu and torch.cpu._is_avx512_bf16_supported()
    return precision == "bf16" or (precision == "auto" and native)


class _WithoutTf32:
    """Inside this context cuDNN's float32 is true float32, not its default of TF32.

    The setting belongs to the whole process, so the last thread to leave puts back what the first found.
    """

    def __init__(self) -> None:
        cudnn: Any = torch.backends.cudnn
        self._operators = [cudnn.conv, cudnn.rnn]
        self._lock = Lock()
        self._entered = 0
        self._found: list[str] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                self._found = [operator.fp32_precision for operator in self._operators]
                for operator in self._operators:
                    operator.fp32_precision = "ieee"
            self._entered += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                for operator, precision in zip(self._operators, self._found, strict=True):
                    operator.fp32_precision = precision


without_tf32 = _WithoutTf32()
