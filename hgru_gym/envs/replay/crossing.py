"""From one of a user's sessions to the next, with what actions did to the user's state."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import offsets, ranges
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.envs.replay.step import Cursor, Step
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.trace import Trace

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Replay

_MOST_OPEN = 15  # a session that starts while more of the user's are open starts unperturbed


class Crossing:
    """What a replay needs for episodes that span sessions.

    A cursor's `users` [rows, depth, H] are the user states before its session, before the one
    before that, and so on. A session reads the first, unless earlier ones have not ended yet.
    """

    def __init__(self, trace: Trace, spans: Spans) -> None:
        log, sessions, tensor = trace.log, spans.sessions, trace.model.tensor
        assert isinstance(trace.model.network, Recurrent)
        self._network, self._user_states = trace.model.network, trace.user_states
        lags = log.session_numbers - log.past_counts
        self.depth = min(int(lags.max()), _MOST_OPEN) + 1
        earlier = np.minimum(np.arange(self.depth), log.session_numbers[sessions, None])
        self._earlier, self._lags = tensor(sessions[:, None] - earlier), tensor(lags[sessions])
        numbers = ranges(np.zeros_like(spans.counts), spans.counts)
        self.numbers = tensor(numbers)  # how many sessions of its episode come before each
        self.goes_on = tensor(numbers + 1 < np.repeat(spans.counts, spans.counts))
        known = offsets(log.items[log.events(sessions)] < trace.model.n_items)
        self._any_known = tensor(np.diff(known[offsets(log.session_lengths[sessions])]) > 0)

    def neutral_users(self, slot: Tensor) -> Tensor:
        return self._user_states[self._earlier[slot]]

    def starts(self, cursor: Cursor, first: Tensor, user: Tensor) -> tuple[Tensor, Tensor]:
        """Each session's first state and the user state that it reads, given the neutral ones."""
        if cursor.users is None:
            return first, user
        lags = self._lags[cursor.slot, None]
        own = cursor.users.take_along_dim(lags[..., None].clamp(max=self.depth - 1), 1)[:, 0]
        own = own.where(lags < self.depth, user)
        unperturbed = (own == user).all(1, keepdim=True)
        return first.where(unperturbed, self._network.start_session(own)), own

    def cross(self, replay: "Replay", cursor: Cursor) -> tuple[Cursor, tuple[Tensor, Step] | None]:
        """Run the rows whose session has ended on to their next decision, or their episode's end.

        It also gives the targets on the way, as the row of each and a step with no action. As
        their number varies, this waits for the device.
        """
        everyone, passed = torch.arange(len(cursor.slot), device=cursor.slot.device), []
        while len(rows := everyone[replay.ended(cursor) & self.goes_on[cursor.slot]]):
            part = self._next_session(replay, cursor.take(rows))
            users, lengths = replay.starts(part)[1], replay.lengths[part.slot]
            for _ in range(min(replay.settings.first_step, int(lengths.max()))):
                live, now = part.seen < lengths, replay.event(part)
                passed.append((rows[live], part.take(live)))
                state = replay.carry(part, users, now, now + live)
                part = part._replace(seen=part.seen + live, state=state)
            cursor = cursor.put(rows, part)
        if not passed:
            return cursor, None
        owners, start = torch.cat([x for x, _ in passed]), Cursor.joined([x for _, x in passed])
        events, zero = replay.event(start), replay.model.zeros(len(owners), replay.action_size)
        ranks = replay.rank(start.state, events)[:, None], replay.neutral_ranks[events, None]
        idle = Step(replay, start, zero, events[:, None], None, start, owners < 0, *ranks)
        return cursor, (owners, idle)

    def _next_session(self, replay: "Replay", ended: Cursor) -> Cursor:
        assert ended.users is not None
        neutral = replay.at(ended.slot, ended.seen)
        slot, before = ended.slot + 1, ended.users[:, 0]
        after = self._network.end_session(ended.state, before)
        # As in the model's own pass, a session of unknown items leaves the user as they are.
        after = after.where(self._any_known[ended.slot, None], before)
        # Another kernel could move an unperturbed state's last bit, and with it a rank.
        same = (ended.state == neutral.state) & (before == self.neutral_users(ended.slot)[:, 0])
        after = self.neutral_users(slot)[:, 0].where(same.all(1, keepdim=True), after)
        users = torch.cat([after[:, None], ended.users[:, :-1]], 1)
        cursor = Cursor(slot, torch.zeros_like(slot), ended.state, users)
        return cursor._replace(state=replay.starts(cursor)[0])
