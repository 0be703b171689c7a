"""Building a model whose weights are about to be replaced by saved ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_FILLS = {Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_}


class _WithoutFills(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FILLS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def without_initialising() -> Iterator[None]:
    """Layers that this thread builds in the block leave their random weights untouched, which costs nothing.

    Nor do the caller's random numbers depend on the block.
    """
    with torch.random.fork_rng([]), _WithoutFills():
        yield
