"""torch's GRU over one sequence, on the CPU and with no gradient.

One row leaves torch's kernels nothing to do but start. This saves a fifth of a `recommend` call
at 5k items, for a session of six events.
"""

import numpy as np
import torch
from torch import Tensor, nn

from hgru_gym._support.compiled import compiled


def run_lone(gru: nn.GRU, inputs: np.ndarray, first: Tensor) -> Tensor:
    """The state [events, H] after each of `inputs`, starting from `first` [1, H]."""
    weights: tuple = gru.weight_ih_l0, gru.weight_hh_l0, gru.bias_ih_l0, gru.bias_hh_l0
    arrays = (one.numpy(force=True) for one in (first, *weights))
    return torch.from_numpy(_steps(np.ascontiguousarray(inputs), *arrays))


@compiled(nogil=True, error_model="numpy")
def _steps(
    inputs: np.ndarray,
    first: np.ndarray,
    input_weight: np.ndarray,
    state_weight: np.ndarray,
    input_bias: np.ndarray,
    state_bias: np.ndarray,
) -> np.ndarray:
    state, size, one = first[0], first.shape[1], np.float32(1)
    states = np.empty((len(inputs), size), first.dtype)
    for step in range(len(inputs)):
        new = _linear(inputs[step], input_weight, input_bias)
        old = _linear(state, state_weight, state_bias)
        for unit in range(size):
            reset = _sigmoid(new[unit] + old[unit])
            keep = _sigmoid(new[size + unit] + old[size + unit])
            total = new[2 * size + unit] + reset * old[2 * size + unit]
            half = _sigmoid(total + total)
            candidate = half + half - one  # tanh
            states[step, unit] = candidate + keep * (state[unit] - candidate)
        state = states[step]
    return states


@compiled(nogil=True, inline="always")
def _sigmoid(value: float) -> float:
    return np.float32(1) / (np.float32(1) + np.exp(-value))


@compiled(nogil=True, fastmath={"reassoc", "contract"})
def _linear(vector: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    out = np.empty_like(bias)
    for row in range(len(weight)):
        total = bias[row]
        for column in range(len(vector)):
            total += weight[row, column] * vector[column]
        out[row] = total
    return out
