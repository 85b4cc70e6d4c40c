"""Says what is wrong with a backbone, by running it on small made-up logs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import Log, offsets
from hgru_gym.errors import InputError, require
from hgru_gym.model.backbone import Backbone, Recurrent, require_shape
from hgru_gym.model.frozen import Borrowed
from hgru_gym.model.trace import Trace, bare_log

User = Sequence[np.ndarray]  # sessions of items
_LENGTHS = ((3, 1, 6, 4), (2,), (5, 2, 3))
_MOST_CUTS = 12  # in one session
# Of the largest state: what another batch shape may change by rounding. GPUs may use TF32.
_ROUNDING, _GPU_ROUNDING = 1e-4, 3e-3


def check_backbone(backbone: Backbone) -> None:
    """Raise an `InputError` if `backbone` sees the future, or breaks another rule of `Backbone`.

    It is run in eval mode, on its own device, and left as it was.
    """
    require(
        isinstance(backbone, Backbone),
        f"{backbone!r:.80} is no backbone: give an instance of a subclass of hgru_gym.Windowed, "
        "Recurrent or Backbone.",
    )
    with evaluating(backbone):
        _check_attributes(backbone)
        users = made_up_users(len(backbone.output_bias))
        long = np.random.default_rng(0).choice(np.concatenate(users[0]), 2 * backbone.context + 3)
        try:
            if isinstance(backbone, Recurrent):
                _check_recurrence(backbone, [*users[0], long], users)
            else:
                _check_encoding(backbone, [*users, [users[1][0], long, users[0][0]]])
        except NotImplementedError as error:
            raise InputError(
                "The backbone lacks a method: a Windowed needs forward, a Recurrent needs step, "
                "end_session and start_session, and any other needs encode."
            ) from error


@contextmanager
def evaluating(network: Backbone) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad(), seeded_init(0):
            network.eval()
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def made_up_users(n_items: int) -> list[User]:
    rng = np.random.default_rng(0)
    return [[rng.integers(n_items, size=size) for size in sizes] for sizes in _LENGTHS]


def states_of(network: Backbone, users: Sequence[User]) -> Tensor:
    """The state [events, H] after each event of `users`."""
    log = _log_of(network, users)
    return Trace(Borrowed(network), log).states(np.arange(len(log.session_users)))


def are_close(found: Tensor, expected: Tensor) -> bool:
    rounding = _ROUNDING if expected.is_cpu else _GPU_ROUNDING
    return bool((found - expected).abs().max() <= rounding * expected.abs().max().clamp(min=1e-3))


def _log_of(network: Backbone, users: Sequence[User]) -> Log:
    sessions = [session for user in users for session in user]
    bounds = [offsets(np.array(list(map(len, groups)))) for groups in (sessions, users)]
    items = np.concatenate(sessions).astype(np.int32)
    return bare_log(items, bounds[0], bounds[1], len(network.output_bias))


def _check_attributes(network: Backbone) -> None:
    for name in ("hidden_size", "context", "step_events"):
        value = getattr(network, name, None)
        require(
            isinstance(value, int) and value > 0,
            f"The backbone's {name} is {value!r}: set it to a positive integer.",
        )
    embeddings, bias = (getattr(network, f"output_{name}", None) for name in ("embeddings", "bias"))
    require(
        isinstance(embeddings, Tensor) and isinstance(bias, Tensor),
        "The backbone needs the tensors output_embeddings [items, hidden_size] and output_bias "
        "[items]: set them, or make them properties.",
    )
    require_shape("output_bias", bias, (network.output_bias.numel(),))
    require_shape("output_embeddings", embeddings, (len(network.output_bias), network.hidden_size))
    _check_values("output_embeddings", network.output_embeddings)
    _check_values("output_bias", network.output_bias)
    for name, value in network.state_dict().items():
        require(
            isinstance(value, Tensor) and value.dtype != torch.bfloat16 and not value.is_sparse,
            f"The backbone's {name} cannot be stored: keep dense tensors, floats as float32.",
        )


def _check_values(name: str, values: Tensor, bound: float = torch.inf) -> None:
    require(
        values.dtype in (torch.float32, torch.get_default_dtype()),
        f"The backbone's {name} gave {values.dtype}: use float32.",
    )
    largest = float(torch.stack(values.aminmax()).abs().max())
    require(
        largest < torch.inf,
        f"The backbone's {name} gave NaN or infinity: look for a row that is wholly masked.",
    )
    require(
        largest <= bound * (1 + _ROUNDING),
        f"The backbone's {name} gave {largest:.3g}, beyond its state_bound of {bound:.3g}: raise "
        "the bound, or leave it out.",
    )


def _require_same(found: Tensor, expected: Tensor, fault: str) -> None:
    require(are_close(found, expected), f"The backbone {fault}.")


_RANDOM = "gives other states each time: draw and drop out only if self.training, and keep no state"
_MIXES = "mixes users: a state changed with the other rows. Normalise and attend within a row"


def _encoded(network: Backbone, log: Log, sessions: np.ndarray) -> list[Tensor]:
    """Each session's states [1 + events, H], from the one before it on."""
    result, lengths = network.encode(log, sessions), log.session_lengths[sessions]
    require(
        isinstance(result, tuple | list) and len(result) == 2,
        "The backbone's encode must give two tensors: the states before sessions and after events.",
    )
    for states, rows in zip(result, (len(sessions), int(lengths.sum())), strict=True):
        require_shape("encode", states, (rows, network.hidden_size))
    _check_values("encode", torch.cat(list(result)), network.state_bound)
    pairs = zip(result[0], result[1].split(lengths.tolist()), strict=True)
    return [torch.cat([first[None], states]) for first, states in pairs]


def _check_encoding(network: Backbone, users: list[User]) -> None:
    """A state must be what it would be in service, where the log ends with its event."""

    def encoded(*users: User) -> list[Tensor]:
        log = _log_of(network, users)
        return _encoded(network, log, np.arange(len(log.session_users)))

    def other(items: np.ndarray) -> np.ndarray:
        return (items + 1) % len(network.output_bias)

    together, alone = encoded(*users), list[Tensor]()
    _require_same(torch.cat(encoded(*users)), torch.cat(together), _RANDOM)
    for user in users:
        alone += (whole := encoded(user))
        for number, session in enumerate(user):
            past, states = user[:number], encoded(user[: number + 1])[-1]
            for seen in np.unique(np.linspace(1, len(session), _MOST_CUTS).astype(int))[:-1]:
                _require_same(
                    encoded([*past, session[:seen]])[-1][1:],
                    states[1 : seen + 1],
                    f"sees the future: the states up to event {seen} of a session changed with "
                    "its later events. Mask them, and do not use a session's length",
                )
            _require_same(
                encoded([*past, other(session[:1])])[-1][0],
                states[0],
                "sees the future: the state before a session changed with that session's events. "
                "Take it from log.past(sessions) alone",
            )
            _require_same(
                states,
                whole[number],
                "sees the future: a session's states changed with the user's later sessions. "
                "Read only log.past(sessions)",
            )
    _require_same(torch.cat(together), torch.cat(alone), _MIXES)
    some = np.arange(len(together))[::-2].copy()
    _require_same(
        torch.cat(_encoded(network, _log_of(network, users), some)),
        torch.cat([together[session] for session in some]),
        "depends on which sessions are asked for, or on their order: take the past from the log",
    )
    first, during, last = users[-1]
    logs = [_log_of(network, [[first, one, last]]) for one in (during, other(during))]
    for log in logs:
        log.past_counts[2] = 1
    found, expected = (_encoded(network, log, np.array([2]))[0] for log in logs)
    _require_same(
        found,
        expected,
        "sees the future: it read a session that began earlier but had not ended. Read only "
        "log.past(sessions)",
    )
    try:
        encoded([first[:0], first, first[:0], last], [first[:0]])
        encoded([first[:0]])
    except (IndexError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The backbone fails on an empty session, as one of unknown items is ({error!r}): give "
            "it a first state and no other."
        ) from error


def _check_recurrence(network: Recurrent, sessions: User, users: list[User]) -> None:
    """The library takes the steps, so states are causal if each is one step from the last."""
    model, size = Borrowed(network), network.hidden_size
    items, lengths = np.concatenate(sessions), np.array(list(map(len, sessions)))
    first, user = (torch.rand(2, len(sessions), size) - 0.5).to(network.output_bias)
    first = first.clamp(-network.state_bound, network.state_bound)
    for name, inputs in {
        "step": (model.tensor(items[: len(first)]), first, user),
        "end_session": (first, user),
        "start_session": (user,),
    }.items():
        method = getattr(network, name)
        require_shape(name, states := method(*inputs), tuple(first.shape))
        _check_values(name, states, torch.inf if name == "end_session" else network.state_bound)
        _require_same(method(*inputs), states, _RANDOM)
        rows = [method(*(one[row, None] for one in inputs)) for row in range(len(first))]
        _require_same(torch.cat(rows), states, _MIXES)
    states = network.run_sessions(items.astype(np.int32), lengths, first, user)
    require_shape("run_sessions", states, (len(items), size))
    _check_values("run_sessions", states, network.state_bound)
    before, owners = states.roll(1, 0), np.repeat(np.arange(len(lengths)), lengths)
    before[offsets(lengths)[:-1]] = first
    _require_same(
        states,
        network.step(model.tensor(items), before, user[owners]),
        "may see the future: run_sessions gives other states than one step after another. Make "
        "them agree, or leave run_sessions out",
    )
    if type(network).encode is not Backbone.encode:
        trace = Trace(model, log := _log_of(network, users))
        every = np.arange(len(log.session_users))
        _require_same(
            torch.cat(network.encode(log, every)),
            torch.cat([trace.starts(every)[0], trace.states(every)]),
            "has an encode that disagrees with its steps: make them agree, or leave encode out",
        )
