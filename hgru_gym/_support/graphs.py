"""CUDA graphs for functions of fixed-shape tensors."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from hgru_gym.errors import require

_WARM_UP_CALLS = 3


def use_graphs(asked: bool | None, device: torch.device, world_size: int = 1) -> bool:
    """Return whether to use CUDA graphs: as `asked`, or by default wherever they can run.

    On an H100 they train six times as fast.
    """
    can_run = device.type == "cuda" and world_size == 1
    require(can_run or not asked, "cuda_graphs needs exactly one CUDA device: turn it off.")
    return can_run if asked is None else asked


def graphed(function: Callable, generator: torch.Generator, enabled: bool | None) -> Callable:
    """Return `function`, as a CUDA graph if `enabled`. It may draw from `generator` alone."""
    return _Graphed(function, generator) if enabled else function


def set_rate(optimizer: torch.optim.Optimizer, rate: float, in_graph: bool | None) -> None:
    """Set the learning rate, as a tensor under a CUDA graph, which would freeze a float."""
    group = optimizer.param_groups[0]
    # A checkpoint may have restored either kind.
    if in_graph and not (isinstance(group["lr"], Tensor) and group["lr"].is_cuda):
        group["lr"] = group["params"][0].new_empty(())
    group.update(lr=group["lr"].fill_(rate) if in_graph else rate, capturable=bool(in_graph))


class _Graphed:
    """Calls `function` eagerly a few times, so that optimisers allocate, then replays a graph.

    Only tensors may differ between calls, and each call overwrites the last one's results.
    """

    def __init__(self, function: Callable[..., Any], generator: torch.Generator):
        self._function = function
        self._calls = 0
        self._graph = torch.cuda.CUDAGraph()
        self._stream = torch.cuda.Stream()
        if torch.__version__ < "2.14.0a0":  # later versions register it on use, and warn of this
            self._graph.register_generator_state(generator)

    def __call__(self, *arguments: Any) -> Any:
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*arguments)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._calls == _WARM_UP_CALLS + 1:
            self._inputs = tree_map_only(Tensor, torch.clone, arguments)
            gc.collect()  # an earlier stage's graph would spoil the capture if freed during it
            # A logger's thread may use the device meanwhile, which the default mode forbids.
            with torch.cuda.graph(self._graph, None, self._stream, "thread_local"):
                self._outputs = self._function(*self._inputs)
            self._slots = _tensors(self._inputs)
        torch._foreach_copy_(self._slots, _tensors(arguments))
        self._graph.replay()
        return self._outputs


def _tensors(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
