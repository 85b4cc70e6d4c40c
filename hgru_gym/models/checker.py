"""Checks that a backbone is causal, by running it on a small synthetic log."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import full_precision
from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import Histories
from hgru_gym.errors import InputError, require
from hgru_gym.models.backbone import Backbone, Recurrent
from hgru_gym.models.frozen import Borrowed
from hgru_gym.models.trace import Trace

_MAX_PREFIXES = 12  # about how many prefixes of a long session are checked
# How far rounding may move a state in a batch of another shape, as a share of the largest state.
_CPU_TOLERANCE = 1e-4
_GPU_TOLERANCE = 3e-3  # a GPU may use TF32


def check_backbone(backbone: Backbone) -> None:
    """Raise an `InputError` if `backbone` sees the future, or breaks another rule of `Backbone`.

    It is run in eval mode, on its own device, and left as it was.

    Examples:
        ```python
        from hgru_gym import HGRU4REC, check_backbone
        from hgru_gym.models.settings import ModelSettings

        model = HGRU4REC(n_items=100, settings=ModelSettings(hidden_size=16))
        check_backbone(model)
        ```
    """
    require(
        isinstance(backbone, Backbone),
        f"{backbone!r:.80} is no backbone: give an instance of a subclass of hgru_gym.Windowed, "
        "Recurrent or Backbone.",
    )
    try:
        with evaluating(backbone):
            _check(backbone)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The backbone fails on a small log that includes an empty session ({error!r}): check "
            "its hidden_size, and the shapes and dtypes of its weights and states."
        ) from error


def _check(network: Backbone) -> None:
    n_items = len(network.output_bias)
    context = 1 if isinstance(network, Recurrent) else network.context
    log = synthetic_log(np.arange(n_items), context, n_items)
    states = states_of(network, log)
    scores = torch.addmv(network.output_bias, network.output_embeddings, states[-1])
    require(
        scores.dtype in (torch.float32, torch.get_default_dtype()),
        f"The backbone's scores are {scores.dtype}: use float32.",
    )
    require(
        bool(states.isfinite().all() and scores.isfinite().all()),
        "The backbone gave NaN or infinity: look for a row that is wholly masked.",
    )
    require(
        float(states.abs().max()) <= network.state_bound * (1 + _CPU_TOLERANCE),
        "The backbone gave a state beyond its state_bound: raise the bound, or leave it out.",
    )
    for tensor in network.state_dict().values():
        tensor.numpy(force=True)  # fails now on what could not be stored after training
    require_close(
        states_of(network, log),
        states,
        "The backbone gives other states each time: draw and drop out only if self.training, and "
        "keep no state between calls.",
    )
    sessions = np.arange(len(log.session_users))
    if isinstance(network, Recurrent):
        # The library takes its steps in order, so one session is enough to show mixed rows.
        sessions = sessions[-1:]
        initial = states[-len(log.session_lengths) :]
        arguments = (log.items % n_items, log.session_lengths, initial, initial.flip(0))
        require_close(
            network.run_sessions(*arguments),
            Recurrent.run_sessions(network, *arguments),
            "The backbone's run_sessions gives other states than one step after another, so it "
            "may see the future: make them agree, or leave run_sessions out.",
        )
    _check_causality(network, log, sessions, states)


def _check_causality(
    network: Backbone, log: Histories, sessions: np.ndarray, states: Tensor
) -> None:
    """Check that the states of `sessions` are those of serving, where nothing later is known."""
    served = []
    expected = []
    for session, first, stop in zip(sessions, *log.past(sessions), strict=True):
        past = [log.session_items(earlier) for earlier in range(first, stop)]
        items = log.session_items(session)
        for length in range(len(items), 0, -(1 + len(items) // _MAX_PREFIXES)):
            so_far = Histories.of([[*past, items[:length]]], log.n_items)
            served.append(Trace(Borrowed(network), so_far).states(np.array([len(past)])))
            expected.append(states[log.session_offsets[session] :][:length])
    require_close(
        torch.cat(served),
        torch.cat(expected),
        "The backbone sees the future, or mixes users: a state changed once later events, "
        "unfinished sessions and other users were left out. Mask later events, do not use a "
        "session's length, read only log.past(sessions), and normalise and attend within a row.",
    )


def synthetic_log(items: np.ndarray, context: int, n_items: int) -> Histories:
    """Return a small log of some of `items`. The same positions in `items` are drawn each time.

    One session is longer than twice `context`. Each opens with the unknown item `n_items`. A
    backbone is not shown that item, so the state after it is the state before the session, and a
    session of nothing else is empty.
    """
    rng = np.random.default_rng(0)
    lengths = [[3, 1, 6, 4], [2], [0, 2, 0, 2 * context + 3, 3], [5, 2, 3]]
    users = [[np.append(n_items, rng.choice(items, size)) for size in user] for user in lengths]
    log = Histories.of(users, n_items + 1)
    log.past_counts[-1] -= 1  # the last session starts before the previous one has ended
    return log


def states_of(network: Backbone, log: Histories) -> Tensor:
    """Return the state [events, H] after each event of `log`."""
    return Trace(Borrowed(network), log).states(np.arange(len(log.session_users)))


def require_close(found: Tensor, expected: Tensor, message: str) -> None:
    """Raise an `InputError` with `message` unless the tensors differ by rounding alone."""
    tolerance = _CPU_TOLERANCE if expected.is_cpu else _GPU_TOLERANCE
    scale = expected.abs().max().clamp(min=1e-3)
    require(bool((found - expected).abs().max() <= tolerance * scale), message)


@contextmanager
def evaluating(network: Backbone) -> Iterator[None]:
    """Put `network` in eval mode for a block, with no gradients and no effect on random state."""
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad(), full_precision(), seeded_init(0):
            network.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
