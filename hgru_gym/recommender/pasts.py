"""Users' earlier sessions, and the states that they lead to, kept between calls."""

import operator
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log, offsets
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.trace import Trace

_CACHED_USERS = 512


@dataclass
class Past:
    """A user's sessions, and as many of their states as were needed so far."""

    sessions: list[np.ndarray]
    counts: list[int]  # how many of the sessions are each one's own past
    start: int = 0  # the first session whose user state is held
    user_states: Tensor | None = None  # before that session, and before some that follow it
    states: dict[int, Tensor] = field(default_factory=dict)  # [events, H], by session


class Pasts:
    """The latest past of the users who were asked for last."""

    def __init__(self) -> None:
        self._pasts: OrderedDict[str | None, tuple[list, Past]] = OrderedDict()

    def get(
        self, user: str | None, sessions: list[np.ndarray], counts: list[int], start: int = 0
    ) -> Past:
        """It keeps the states of the sessions that it shares with the user's last past. The caller
        gives it the user state before a `start` above zero."""
        keys = list(zip(map(np.ndarray.tobytes, sessions), counts, strict=True))
        old_keys, past = self._pasts.pop(user, ([], Past([], [])))
        if start != past.start:
            past = Past(sessions, counts, start)
        elif keys != old_keys:
            shared = sum(1 for _ in takewhile(bool, map(operator.eq, keys, old_keys)))
            states = {number: one for number, one in past.states.items() if number < shared}
            known = None if past.user_states is None else past.user_states[: shared + 1 - start]
            past = Past(sessions, counts, start, known, states)
        self._pasts[user] = keys, past
        if len(self._pasts) > _CACHED_USERS:
            self._pasts.popitem(last=False)
        return past


class Recalled(Trace):
    """A log in which each user is a past and then the `current` session, at one of `times`. It
    takes what states it can from the pasts, and leaves the others there."""

    def __init__(
        self,
        model: FrozenModel,
        everyone: Log,
        pasts: list[Past],
        now: list[np.ndarray],
        times: list[int],
    ) -> None:
        sessions = [
            one for past, last in zip(pasts, now, strict=True) for one in (*past.sessions, last)
        ]
        users = offsets(np.array([len(past.sessions) + 1 for past in pasts]))
        bounds, blank = offsets(np.array(list(map(len, sessions)))), np.zeros(len(sessions))
        clock = np.array(times).repeat(bounds[users[1:]] - bounds[users[:-1]])
        items = np.concatenate(sessions)
        log = Log(items, bounds, users, blank, blank, [], everyone.item_ids, clock)
        for first, past in zip(users[:-1], pasts, strict=True):
            log.past_counts[first : first + len(past.counts)] = past.counts
        super().__init__(model, log)
        self.everyone = everyone
        self.current, self._pasts = users[1:] - 1, pasts
        firsts, behind = (users[:-1] + [past.start for past in pasts]).tolist(), []
        for user, (first, past) in enumerate(zip(firsts, pasts, strict=True)):
            if past.user_states is not None:
                self.user_states[first : first + len(past.user_states)] = past.user_states
                self.known[user] = past.start + len(past.user_states) - 1
            if past.user_states is None or self.known[user] < len(past.sessions):
                behind.append(user)
        self._starts = super().starts(self.current)
        for user in behind:
            pasts[user].user_states = self.user_states[firsts[user] : users[user + 1]].clone()

    def starts(self, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        return self._starts if self._are_current(sessions) else super().starts(sessions)

    def _are_current(self, sessions: np.ndarray) -> bool:
        return sessions.tobytes() == self.current.tobytes()

    def states(self, sessions: np.ndarray) -> Tensor:
        if self._are_current(sessions):
            return super().states(sessions)
        log = self.log
        places = [(self._pasts[log.session_users[s]], log.session_numbers[s]) for s in sessions]
        found = [past.states.get(number) for past, number in places]
        missing = np.array([states is None for states in found])
        is_past = np.array([number < len(past.sessions) for past, number in places])
        # Apart, so that a call's rounding does not depend on what was cached.
        for rows in map(np.flatnonzero, (missing & is_past, ~is_past)):
            fresh = (
                super().states(sessions[rows]).split(log.session_lengths[sessions[rows]].tolist())
            )
            for row, states in zip(rows, fresh, strict=True):
                (past, number), found[row] = places[row], states
                if is_past[row]:
                    past.states[number] = states.clone()
        return torch.cat(found)  # type: ignore[arg-type]
