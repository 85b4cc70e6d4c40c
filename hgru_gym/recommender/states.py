"""Users' states after all their sessions, stored so that a first call need not replay those."""

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agent.stored import StoredAgent, served
from hgru_gym.data.log import Log, chunks, offsets, ranges
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.trace import Trace, bare_log
from hgru_gym.runs import Run

_LEAST_SESSIONS = 3  # fewer are quick to replay, and most users of a large log have fewer
_CHUNK_EVENTS = 1 << 20


def suffices(agent: StoredAgent | None) -> bool:
    """Whether a user's latest state is all that `agent` needs of the model's earlier ones."""
    env = None if agent is None else agent.settings.env
    return env is None or not (env.spans_sessions or env.acting.reads_past_states)


def store_states(run: Run, device: str | torch.device) -> None:
    """Those of the served model, unless they are there already or would be of no use."""
    method, log = served(run), run.log
    agent = StoredAgent.load(run, method.policy, "cpu") if method.policy else None
    file, source = f"states/{method.base}", f"models/{method.base}"
    users = np.flatnonzero(np.diff(log.user_offsets) >= _LEAST_SESSIONS)
    if run.current_facts(file) or not (len(users) and suffices(agent)):
        return
    model = run.load_model(method.base, device)
    if isinstance(model.network, Recurrent):
        events = np.diff(log.session_offsets[log.user_offsets])[users]
        states = [_after_all(model, log, users[part]) for part in chunks(events, _CHUNK_EVENTS)]
        arrays = {"users": users, "states": torch.cat(states)}
        run.save(file, arrays, {"sources": {source: run.digest(source)}})


class StoredStates:
    """What `store_states` left in `run` for `model`, if anything."""

    def __init__(self, run: Run, model: str) -> None:
        file, log = f"states/{model}", run.log
        arrays = run.load(file)[0] if run.current_facts(file) else {}
        users, self._states = arrays.get("users", np.arange(0)), arrays.get("states", np.zeros(0))
        self._rows, self._counts = np.full(log.n_users, -1), np.diff(log.user_offsets)
        self._rows[users] = np.arange(len(users))

    def after(self, user: int, sessions: int) -> np.ndarray | None:
        """The state [1, H] after the user's first few `sessions`, if that is the one held."""
        row = self._rows[user]
        return self._states[row, None] if row >= 0 and sessions == self._counts[user] else None


def _after_all(model: FrozenModel, log: Log, users: np.ndarray) -> Tensor:
    """The user state before one more session of each of `users`."""
    counts = np.diff(log.user_offsets)[users]
    sessions, ends = ranges(log.user_offsets[users], counts), counts.cumsum()
    bounds = offsets(np.insert(log.session_lengths[sessions], ends, 0))
    longer = bare_log(log.items[log.events(sessions)], bounds, offsets(counts + 1), log.n_items)
    longer.past_counts[:] = np.insert(log.past_counts[sessions], ends, counts)
    return Trace(model, longer).starts(longer.user_offsets[1:] - 1)[1]
