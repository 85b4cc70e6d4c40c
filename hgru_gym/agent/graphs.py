"""CUDA graphs for functions of fixed-shape tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

_WARM_UP_CALLS = 3


class Graphed:
    """Calls `function` plainly a few times, so that optimisers allocate, then replays a graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._calls = function, 0
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, *arguments: Any) -> Any:
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function(*arguments)
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        if self._calls == _WARM_UP_CALLS + 1:
            self._inputs = tree_map(torch.clone, arguments)
            with torch.cuda.graph(self._graph):
                self._outputs = self._function(*self._inputs)
        torch._foreach_copy_(tree_leaves(self._inputs), tree_leaves(arguments))
        self._graph.replay()
        return tree_map(torch.clone, self._outputs)
