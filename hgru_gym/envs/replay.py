"""Log replay: the user takes the logged items, whatever the ranking.

A step has fixed shapes and no host sync, unless episodes span sessions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import release_memory
from hgru_gym.data.log import enumerate_groups
from hgru_gym.envs.dynamics import Draws, Dynamics
from hgru_gym.envs.rewards import Outcome, compute_rewards
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies.perturbations import Perturbation, rank_states
from hgru_gym.models.ranking import CUTOFF
from hgru_gym.models.trace import Trace
from hgru_gym.sessions import SessionBatch

_READ_ROWS = 1 << 14
_LARGE_ROWS = 100_000


class Replay(Dynamics):
    """Caches the strategy's inputs for every prefix of some sessions, from empty to whole.

    Its batches also have the inputs `states` (the unperturbed ones), `targets` (the next items)
    and `neutral_ranks` (of those items, or 0 after a session's last event).

    Args:
        cutoff: Ranks are truncated at one past this, or past the reward's cutoff if it is larger.
        observes_ends: Also read the strategy's inputs after each session's last event. If off,
            an ended session has arbitrary ones, which saves a quarter where sessions are short.
    """

    def __init__(
        self,
        trace: Trace,
        sessions: np.ndarray,
        settings: EnvSettings,
        cutoff: int = CUTOFF,
        observes_ends: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(trace, sessions, settings, **options)
        self.cutoff = max(cutoff, settings.deepest_rank)
        self.carries = settings.carry and isinstance(self.strategy, Perturbation)
        log, tensor = self.histories, self.model.tensor
        counts = log.session_lengths[sessions] + 1
        slots, lengths = enumerate_groups(counts)
        self.states = self.model.empty(len(slots), self.model.hidden_size)
        self.states[self.first_rows] = self.first_states
        self.states[tensor(np.flatnonzero(lengths))] = trace.states(sessions)
        if len(slots) > _LARGE_ROWS:  # encoding the users' pasts has left the heap full of holes
            release_memory()
        events = (log.session_offsets[sessions][slots] + lengths).clip(max=len(log.items) - 1)
        self._slots = tensor(slots)
        self._events = tensor(events)
        self.targets = tensor(log.items[events]).long()
        has_next = lengths + 1 < counts[slots]
        self.target_rows = tensor(np.flatnonzero((lengths > 0) & has_next))

        is_read = has_next | observes_ends
        read_rows = tensor(np.flatnonzero(is_read))
        self._input_rows = tensor((is_read.cumsum() - 1).clip(0))
        self._inputs: dict[str, Tensor] = {}
        # In parts, as reading takes several times the memory of its result.
        for start in range(0, len(read_rows), _READ_ROWS):
            part = slice(start, start + _READ_ROWS)
            for name, values in self.read(self.at_rows(read_rows[part])).items():
                if not start:
                    self._inputs[name] = values.new_empty(len(read_rows), *values.shape[1:])
                self._inputs[name][part] = values

    def locate(self, batch: SessionBatch, name: str) -> tuple[Tensor, Tensor]:
        return self._inputs[name], self._input_rows[batch.row]

    def lookup(self, batch: SessionBatch, name: str) -> Tensor | None:
        if name in ("states", "targets", "neutral_ranks"):
            return getattr(self, name).index_select(0, batch.row)
        if name not in self._inputs:
            return None
        table, rows = self.locate(batch, name)
        return table.index_select(0, rows)

    @cached_property
    def neutral_ranks(self) -> Tensor:
        """The frozen model's rank of the next item, for each row of the tables."""
        rows = torch.cat([self.target_rows, self.first_rows])
        ranks = self.model.catalogue.rank(self.states[rows], self.targets[rows], self.cutoff)
        return torch.zeros_like(self.targets).index_copy_(0, rows, ranks)

    def at(self, slot: Tensor, length: Tensor) -> SessionBatch:
        """Return unperturbed sessions, after `length` events."""
        state = self.states.index_select(0, self.first_rows[slot] + length)
        return SessionBatch(self, slot, length, state, self.first_users(slot))

    def at_rows(self, rows: Tensor) -> SessionBatch:
        """Return the unperturbed sessions at some rows of the tables."""
        slot = self._slots[rows]
        return self.at(slot, rows - self.first_rows[slot])

    def begin(self, slot: Tensor) -> SessionBatch:
        return self.at(slot, torch.full_like(slot, self.settings.first_step))

    def decisions(self) -> SessionBatch:
        """Return every decision of every session, as the neutral policy meets them."""
        settings = self.settings
        slots, numbers = enumerate_groups(settings.decisions(self.histories, self.sessions))
        lengths = settings.first_step + settings.interval * numbers
        return self.at(self.model.tensor(slots), self.model.tensor(lengths))

    def advance(
        self, sessions: SessionBatch, action: Tensor, draws: Draws | None = None
    ) -> "ReplayStep":
        acted = sessions
        if self.carries:
            acted = replace(sessions, state=self.strategy.next_state(sessions, action))
        targets, after = self._follow(acted, self.settings.interval)
        rows = torch.arange(len(sessions), device=action.device)
        groups = [(rows.repeat(self.settings.interval), targets)]
        while after.users is not None and len(
            moving := rows[self._has_ended(after) & self.has_next[after.slot]]
        ):
            part = self._next_session(after.take(moving))
            if count := min(self.settings.first_step, int(self.lengths[part.slot].max())):
                targets, part = self._follow(part, count)
                groups.append((moving.repeat(count), targets))
            after = after.put(moving, part)
        return ReplayStep(self, sessions, action, groups, after, self._has_ended(after))

    def try_actions(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        """Return the next item's reward [rows, n] under each of `actions` [rows, n, action]."""
        actions, rows = actions.clamp(-1, 1), sessions.row[:, None]
        ranks = self.strategy.ranks(sessions, actions, self.cutoff)
        slates = partial(self.strategy.slates, sessions, actions)
        rewards = self.rewards(rows.expand_as(ranks), ranks, slates)
        return rewards - self.neutral_rewards(rows) if self.settings.paired else rewards

    def rewards(self, rows: Tensor, ranks: Tensor, slates: Callable[[int], Tensor]) -> Tensor:
        """Return the reward of the items after some table `rows`, at `ranks` of the same shape.

        `slates(k)` gives the top k items of each. Padding has rank 0, and earns nothing.
        """
        rows, real, k = rows.flatten(), ranks.flatten() > 0, self.settings.reward_cutoff
        miss = self.settings.deepest_rank + 1  # as in training, however deep this replay ranks
        outcome = Outcome(
            self.log,
            ranks.flatten().where(real, miss).clamp_(max=miss),
            self.targets[rows],
            k,
            lambda: slates(min(k, self.model.n_items)).flatten(0, -2),
            self._events[rows],
        )
        return compute_rewards(self.settings.reward, outcome, real).view(ranks.shape)

    def neutral_rewards(self, rows: Tensor) -> Tensor:
        """Return the neutral policy's reward at some table rows."""
        if not self.settings.has_own_reward:  # a user's function may change, so it is not cached
            return self._neutral_rewards[rows]
        return self.rewards(rows, self.neutral_ranks[rows], partial(self.neutral_slates, rows))

    def neutral_slates(self, rows: Tensor, k: int) -> Tensor:
        """Return the frozen model's top items [rows, k] at some table rows."""
        zero = self.model.zeros(rows.numel(), 1, self.action_size)
        return self.strategy.slates(self.at_rows(rows.flatten()), zero, k)[:, 0]

    def blank_info(self, rows: int, top_k: int) -> dict[str, Tensor]:
        ranks = self.lengths.new_zeros(rows, self.settings.interval)
        info = {"ranks": ranks, "neutral_ranks": ranks.clone()}
        if top_k:
            info |= {"targets": ranks - 1, "slates": ranks.new_full((*ranks.shape, top_k), -1)}
        return info

    @cached_property
    def _neutral_rewards(self) -> Tensor:
        rows = torch.arange(len(self._slots), device=self.model.device)
        return self.rewards(rows, self.neutral_ranks, partial(self.neutral_slates, rows))

    def _has_ended(self, sessions: SessionBatch) -> Tensor:
        return sessions.length == self.lengths[sessions.slot]

    def _is_unperturbed(self, sessions: SessionBatch, user: Tensor, logged: Tensor) -> Tensor:
        """Return [rows, 1] which sessions are in their cached state.

        Those rows take their next state from the cache too. Computing it in another batch could
        change its last bit, and with it a rank.
        """
        same = (sessions.state == sessions["states"]).all(1, keepdim=True)
        return same if sessions.users is None else same & (user == logged).all(1, keepdim=True)

    def _follow(self, sessions: SessionBatch, count: int) -> tuple[SessionBatch, SessionBatch]:
        """Append up to `count` logged events. Return the sessions before each, and after all."""
        slot, users = sessions.slot, sessions.users
        steps = torch.arange(count + 1, device=slot.device)[:, None]
        lengths = torch.minimum(sessions.length + steps, self.lengths[slot])
        rows = self.first_rows[slot] + lengths
        states = torch.embedding(self.states, rows[1:])
        if self.carries:
            user, stepped = sessions.starts[1], [sessions.state]
            for items in self.targets[rows[:-1]].where(lengths.diff(dim=0) > 0, -1):
                stepped.append(self.model.step(items, stepped[-1], user))
            unperturbed = self._is_unperturbed(sessions, user, self.user_states[slot])
            states = states.where(unperturbed, torch.stack(stepped[1:]))
        *passed, after = (
            SessionBatch(self, slot, length, state, users)
            for length, state in zip(lengths[1:], states, strict=True)
        )
        return SessionBatch.cat([sessions, *passed]), after

    def _next_session(self, ended: SessionBatch) -> SessionBatch:
        assert ended.users is not None
        moved = ended.next_session(self.trace.has_known_items(ended.sessions))
        assert moved.users is not None
        logged = self.logged_user_states(ended.slot)[:, 0]
        unperturbed = self._is_unperturbed(ended, ended.users[:, 0], logged)
        newest = self.logged_user_states(moved.slot)[:, 0].where(unperturbed, moved.users[:, 0])
        moved = replace(moved, users=torch.cat([newest[:, None], moved.users[:, 1:]], 1))
        return replace(moved, state=moved.starts[0])


@dataclass
class ReplayStep:
    """The result of an action in replay. Ranks and rewards are computed only when they are read.

    Its *targets* are the item after each decision, and then those that came before the next one.

    Attributes:
        groups: Groups of targets: the row of each, and its session just before it, with the state
            that was carried.
    """

    replay: Replay
    before: SessionBatch
    action: Tensor
    groups: list[tuple[Tensor, SessionBatch]]
    after: SessionBatch
    terminated: Tensor

    @cached_property
    def targets(self) -> SessionBatch:
        """[targets] The session just before each target."""
        return SessionBatch.cat([sessions for _, sessions in self.groups])

    @property
    def rows(self) -> Tensor:
        """[targets] The table row before each target."""
        return self.targets.row

    @cached_property
    def neutral_ranks(self) -> Tensor:
        """[targets] The frozen model's ranks. Padding, past a session's end, has 0."""
        return self.replay.neutral_ranks[self.rows]

    @cached_property
    def ranks(self) -> Tensor:
        """[targets] The ranks under the action. Padding has 0."""
        replay = self.replay
        if replay.carries:
            ranks = rank_states(self.targets, self.targets.state[:, None], replay.cutoff)[:, 0]
        else:
            acted = replay.strategy.ranks(self.before, self.action[:, None], replay.cutoff)
            ranks = torch.cat([acted[:, 0], self.neutral_ranks[len(acted) :]])
        return ranks.mul_(self.neutral_ranks > 0)

    def slates(self, k: int) -> Tensor:
        """Return the top items [targets, k] before each target."""
        slates = [self.replay.strategy.slates(self.before, self.action[:, None], k)]
        if len(later := self.targets.take(slice(len(self.before), None))):
            zero = self.action.new_zeros(len(later), 1, self.action.shape[1])
            slates.append(self.replay.strategy.slates(later, zero, k))
        return torch.cat(slates)[:, 0]

    @cached_property
    def target_rewards(self) -> Tensor:
        """[targets] Each target's reward."""
        return self.replay.rewards(self.rows, self.ranks, self.slates)

    @cached_property
    def rewards(self) -> Tensor:
        """[rows] The mean reward of each row's targets, less the neutral policy's if paired."""
        rewards, count = self.target_rewards, len(self.before)
        if self.replay.settings.paired:
            rewards = rewards - self.replay.neutral_rewards(self.rows)
        if len(rewards) == count:
            return rewards
        both = torch.stack([rewards, self.ranks > 0], 1)
        owners = torch.cat([rows for rows, _ in self.groups])
        totals, targets = both.new_zeros(count, 2).index_add_(0, owners, both).T
        return totals / targets.clamp(min=1)

    def info(self, top_k: int) -> dict[str, Tensor]:
        """Return the ranks [rows, interval] of the targets in the action's own session."""
        info = {"ranks": self.ranks, "neutral_ranks": self.neutral_ranks}
        if top_k:
            real = self.ranks > 0
            info["targets"] = self.replay.targets[self.rows].where(real, -1)
            info["slates"] = self.slates(top_k).where(real[:, None], -1)
        # Each group lists its targets step by step, with every row in each step.
        shape = self.replay.settings.interval, len(self.before)
        return {
            name: values[: shape[0] * shape[1]].unflatten(0, shape).transpose(0, 1).clone()
            for name, values in info.items()
        }
