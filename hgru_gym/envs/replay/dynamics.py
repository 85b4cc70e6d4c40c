"""Log replay on tensors. It steps a batch of sessions with fixed shapes and no host sync, unless
an episode spans sessions.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import offsets, ranges
from hgru_gym.envs.observations import observation_bounds
from hgru_gym.envs.replay.crossing import Crossing
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.envs.replay.step import Cursor, Step
from hgru_gym.envs.rewards import Outcome, checked
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.trace import Trace
from hgru_gym.ranking import CUTOFF


class _Rows(NamedTuple):
    slots: Tensor  # of each table row, as are the next two
    next_events: Tensor
    next_items: Tensor
    scored: Tensor
    openings: Tensor


class Replay:
    """Some sessions, with everything that no action can change computed once.

    It holds no position, so any number of envs can share it. Tables have a row per event, but
    for the first `skipped` of each session, and one for its start if a decision is due there
    or an episode can come to it.
    """

    def __init__(
        self,
        trace: Trace,
        sessions: np.ndarray,
        settings: EnvSettings,
        skipped: np.ndarray | None = None,
        cutoff: int = CUTOFF,
    ) -> None:
        self.model, self.log = model, log = trace.model, trace.log
        self.sessions, self.settings, self.strategy = sessions, settings, settings.acting
        settings.require_fits(type(model.network))
        self.cutoff = max(cutoff, settings.deepest_rank)
        self.action_size = self.strategy.action_size(model.hidden_size)
        lengths = log.session_lengths[sessions]
        if skipped is None:
            skipped = np.full(
                len(sessions), -int(settings.spans_sessions or not settings.first_step)
            )
        bounds = offsets(lengths - skipped)
        self.lengths, self._first_events = (
            model.tensor(lengths),
            model.tensor(bounds[:-1] - skipped),
        )
        self._first_states, self._users = trace.starts(sessions)
        self._tables = self.strategy.precompute(trace, sessions, skipped)
        self.crossing = Crossing(trace, self.spans) if settings.spans_sessions else None
        self._states, self._skipped = self._tables["states"], skipped

    @cached_property
    def spans(self) -> Spans:
        return Spans(self.log, self.sessions, self.settings)

    @cached_property
    def _rows(self) -> _Rows:
        """Made when first needed, as serving ranks no target."""
        log, skipped = self.log, self._skipped
        counts = log.session_lengths[self.sessions] - skipped
        seen, slots = ranges(skipped + 1, counts), np.repeat(np.arange(len(counts)), counts)
        owners = self.sessions[slots]
        following = (log.session_offsets[owners] + seen).clip(max=len(log.items) - 1)
        scored = np.flatnonzero((seen < log.session_lengths[owners]) & (seen > 0))
        items = log.items[following].astype(np.int64)
        return _Rows(
            *map(self.model.tensor, (slots, following, items, scored, np.flatnonzero(seen == 0)))
        )

    @property
    def scored_events(self) -> Tensor:
        """The table rows that rank a next item."""
        return self._rows.scored

    @property
    def openings(self) -> Tensor:
        """Those that rank a session's first."""
        return self._rows.openings

    @cached_property
    def neutral_ranks(self) -> Tensor:
        ranks, scored = (
            torch.zeros_like(self._rows.next_items),
            torch.cat([self.scored_events, self.openings]),
        )
        states, targets = self._states[scored], self._rows.next_items[scored]
        return ranks.index_copy_(0, scored, self.model.catalogue.rank(states, targets, self.cutoff))

    @cached_property
    def observation_bounds(self) -> Tensor:
        return self.model.tensor(
            observation_bounds(self.strategy.features.values(), self.model.network)
        )

    def event(self, cursor: Cursor) -> Tensor:
        """The table row of each cursor's latest event."""
        return self._first_events[cursor.slot] + cursor.seen - 1

    def table(self, name: str, cursor: Cursor) -> Tensor:
        return self.tables(cursor, name)[0]

    def tables(self, cursor: Cursor, *names: str) -> list[Tensor]:
        events = self.event(cursor)
        return [self._tables[name].index_select(0, events) for name in names]

    def next_items(self, cursor: Cursor) -> Tensor:
        return self.targets(self.event(cursor))

    def targets(self, events: Tensor) -> Tensor:
        """The items that follow these table rows."""
        return self._rows.next_items[events]

    def at(self, slot: Tensor, seen: Tensor) -> Cursor:
        """Unperturbed sessions, after `seen` events."""
        return Cursor(slot, seen, self._states.index_select(0, self._first_events[slot] + seen - 1))

    def with_users(self, cursor: Cursor) -> Cursor:
        """With the user states that an episode across sessions takes along."""
        if self.crossing is None or cursor.users is not None:
            return cursor
        return cursor._replace(users=self.crossing.neutral_users(cursor.slot))

    def ended(self, cursor: Cursor) -> Tensor:
        return cursor.seen == self.lengths[cursor.slot]

    def starts(self, cursor: Cursor) -> tuple[Tensor, Tensor]:
        """Each session's first state, and the user state that it reads."""
        first, user = (x.index_select(0, cursor.slot) for x in (self._first_states, self._users))
        return self.crossing.starts(cursor, first, user) if self.crossing else (first, user)

    def after(self, events: Tensor) -> Cursor:
        """Unperturbed sessions, whose latest events are these table rows."""
        slot = self._rows.slots[events]
        return self.at(slot, events - self._first_events[slot] + 1)

    def begin(self, slot: Tensor) -> Cursor:
        return self.with_users(self.at(slot, torch.full_like(slot, self.settings.first_step)))

    def decisions(self) -> Cursor:
        """Every decision of every session, as the neutral policy meets them."""
        settings = self.settings
        counts = settings.decisions(self.log, self.sessions)
        slots = np.repeat(np.arange(len(counts)), counts)
        seen = settings.first_step + settings.interval * (
            np.arange(len(slots)) - offsets(counts)[slots]
        )
        return self.at(self.model.tensor(slots), self.model.tensor(seen))

    def observe(self, cursor: Cursor) -> Tensor:
        """[H_init, H_pred, H_sess, log t] (thesis Algorithm 3), then the strategy's features."""
        parts = [
            self.starts(cursor)[0],
            self.predicted(cursor),
            cursor.state,
            cursor.seen[:, None].float().log(),
        ]
        if self.strategy.features:
            parts.append(self.table("features", cursor))
        return torch.cat(parts, dim=1).clamp_(*self.observation_bounds)

    def actor_inputs(self, cursor: Cursor) -> Tensor:
        """The part of the observation that this strategy's own actor reads."""
        return self.table("features", cursor) if self.strategy.features else self.observe(cursor)

    def perturb(self, cursor: Cursor, action: Tensor) -> Tensor:
        return self.strategy.apply(self, cursor, action.clamp(-1, 1))

    def scores(self, cursor: Cursor, action: Tensor) -> Tensor:
        """Every item's score [rows, items] under `action`."""
        return self.strategy.scores(self, cursor, action.clamp(-1, 1))

    def rank(self, states: Tensor, events: Tensor) -> Tensor:
        """The rank of the item after each of `events`, from `states` [events, H]."""
        ranks = self.model.catalogue.rank(states, self._rows.next_items[events], self.cutoff)
        # On an accelerator another batch shape could move a score's last bit, and with it a rank.
        return self.neutral_ranks[events].where((states == self._states[events]).all(1), ranks)

    def try_actions(self, cursor: Cursor, actions: Tensor) -> Tensor:
        """What the next item earns [rows, n] under each of `actions` [rows, n, action]."""
        actions, events = actions.clamp(-1, 1), self.event(cursor)[:, None]
        ranks = self.strategy.ranks(self, cursor, actions)
        earned = self.earn(
            events.expand_as(ranks), ranks, lambda k: self.strategy.slates(self, cursor, actions, k)
        )
        return earned - self.neutral_earnings(events) if self.settings.paired else earned

    def advance(self, cursor: Cursor, action: Tensor) -> Step:
        """Take an action in each row, and run its episode on to the next decision or the end."""
        settings, lengths = self.settings, self.lengths[cursor.slot]
        ahead = torch.arange(settings.interval + 1, device=lengths.device)
        seen = torch.minimum(cursor.seen[:, None] + ahead, lengths[:, None])
        events = self._first_events[cursor.slot][:, None] + seen - 1
        neutral_ranks = self.neutral_ranks[events[:, :-1]]
        ranks = neutral_ranks.clone()
        action, between = action.clamp(-1, 1), None
        ranks[:, :1] = self.strategy.ranks(self, cursor, action[:, None])
        if settings.carry:
            users, states = self.starts(cursor)[1], [self.perturb(cursor, action)]
            for now, after in zip(events.T[:-1], events.T[1:], strict=True):
                states.append(self.carry(cursor._replace(state=states[-1]), users, now, after))
            last, between = states[-1], torch.stack(states, dim=1)[:, 1:-1]
            ranks[:, 1:] = self.rank(between.flatten(0, 1), events[:, 1:-1].flatten()).view_as(
                ranks[:, 1:]
            )
        else:
            last = self._states.index_select(0, events[:, -1])
        ranks *= neutral_ranks > 0
        moved, later = Cursor(cursor.slot, seen[:, -1], last, cursor.users), None
        if self.crossing:
            moved, later = self.crossing.cross(self, self.with_users(moved))
        taken = self, cursor, action, events[:, :-1], between
        return Step(*taken, moved, self.ended(moved), ranks, neutral_ranks, later)

    def earn(self, events: Tensor, ranks: Tensor, slates: Callable[[int], Tensor]) -> Tensor:
        """The reward of the items after `events`, at `ranks` of the same shape. `slates` gives the
        top k items of each. Padding, of rank 0, is shown as a miss and then earns nothing."""
        rows, real, k = events.flatten(), ranks.flatten() > 0, self.settings.reward_cutoff
        miss = self.settings.deepest_rank + 1  # as in training, however deep this replay ranks
        outcome = Outcome(
            self.log,
            ranks.flatten().where(real, miss).clamp_(max=miss),
            self._rows.next_items[rows],
            k,
            lambda: slates(min(k, self.model.n_items)).flatten(0, -2),
            self._rows.next_events[rows],
        )
        return checked(self.settings.reward, outcome, real).view(ranks.shape)

    def neutral_earnings(self, events: Tensor) -> Tensor:
        """A user's function is asked each time, as it may change while it is used."""
        if not self.settings.has_own_reward:
            return self._earnings[events]
        return self.earn(events, self.neutral_ranks[events], partial(self.neutral_slates, events))

    @cached_property
    def _earnings(self) -> Tensor:
        events = torch.arange(len(self._rows.slots), device=self.model.device)
        return self.earn(events, self.neutral_ranks, partial(self.neutral_slates, events))

    def neutral_slates(self, events: Tensor, k: int) -> Tensor:
        zero = self.model.zeros(events.numel(), 1, self.action_size)
        return self.strategy.slates(self, self.after(events.flatten()), zero, k)

    def carry(self, cursor: Cursor, users: Tensor, now: Tensor, after: Tensor) -> Tensor:
        """The cursor's state, stepped from the table row `now` to `after`: the next or the same."""
        assert isinstance(self.model.network, Recurrent)
        state, items, last = cursor.state, self._rows.next_items[now], self.model.n_items - 1
        stepped = self.model.network.step(items.clamp(max=last), state, users)
        # Another kernel could move an unperturbed state's last bit, and with it a rank.
        unperturbed = (state == self._states.index_select(0, now)).all(1, keepdim=True)
        if self.crossing:
            unperturbed &= (users == self._users[cursor.slot]).all(1, keepdim=True)
        stepped = torch.where(unperturbed, self._states.index_select(0, after), stepped)
        return torch.where(((now == after) | (items > last))[:, None], state, stepped)

    def predicted(self, cursor: Cursor) -> Tensor:
        return self.model.predicted(cursor.state, self.starts(cursor)[1])
