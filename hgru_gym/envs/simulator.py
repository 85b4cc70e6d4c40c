"""The simulator: the recommender shows a slate, and a `User` responds to it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from hgru_gym.envs.dynamics import Draws, Dynamics
from hgru_gym.envs.rewards import Outcome, compute_rewards, given_object
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import Strategy
from hgru_gym.envs.users import MAX_EVENTS, Feedback, LoggedUser, SimulatedUser, User
from hgru_gym.errors import require
from hgru_gym.models.trace import Trace
from hgru_gym.sessions import SessionBatch
from hgru_gym.signals.selection import FROM_MODEL

MISS = 1000  # the rank of an item that was not clicked
REMEMBERED_SLATES = 32


@dataclass
class SimulatedStep:
    """The result of a slate in each row.

    Its *events* are the users' responses, and then the first items of any sessions that began.

    Attributes:
        owners: [events] The row of each event.
        items: [events] The item taken, or -1 where the user gave up.
        outcome: The events, as a reward reads them.
    """

    before: SessionBatch
    after: SessionBatch
    terminated: Tensor
    owners: Tensor
    items: Tensor
    outcome: Outcome
    reward: str

    @property
    def rewards(self) -> Tensor:
        """[rows] The sum of each row's rewards."""
        return self.total(compute_rewards(self.reward, self.outcome, self.items >= 0))

    def total(self, values: Tensor) -> Tensor:
        """Return each row's sum of `values` [events]."""
        return values.new_zeros(len(self.before)).index_add_(0, self.owners, values)

    def info(self, top_k: int = 0) -> dict[str, Tensor]:
        """Return the slate, the item that the user took, and whether that was a click."""
        info = {"slate": self.outcome.slate, "target": self.items, "clicked": self.outcome.hit}
        return {name: values[: len(self.before)] for name, values in info.items()}


class Branches(NamedTuple):
    """What would follow each of n actions in each row."""

    rewards: Tensor  # [rows, n]
    continues: Tensor  # [rows, n] whether the session would go on
    summaries: Tensor  # [rows, n, size] as `Simulator.summarise` gives them


class Simulator(Dynamics):
    """Sessions that start as logged ones do, with their user, past, time and first item."""

    def __init__(
        self,
        trace: Trace,
        sessions: np.ndarray,
        settings: EnvSettings,
        strategy: Strategy | None = None,
    ) -> None:
        log, tensor = trace.log, trace.model.tensor
        first_events = log.session_offsets[sessions]
        times = None if log.event_times is None else log.times[first_events]
        super().__init__(trace, sessions, settings, strategy, times=times, state_cache={})
        self.slate_size = min(settings.slate_size, self.model.n_items)
        self.user = user_class(settings)(settings)
        self.first_items = tensor(log.items[first_events]).long()
        slot = tensor(np.arange(len(sessions)))
        users = self.first_users(slot)
        # A batch would refer back to this object, and the cycle would delay freeing both.
        empty = SessionBatch(self, slot, 0 * slot, self.first_states, users)
        self._opened = self._open(empty).tensors()

    def begin(self, slot: Tensor) -> SessionBatch:
        return SessionBatch(self, **self._opened).take(slot)

    def advance(self, sessions: SessionBatch, action: Tensor, draws: Draws) -> SimulatedStep:
        slate = self.strategy.slates(sessions, action[:, None], self.slate_size)[:, 0]
        state = self.strategy.next_state(sessions, action) if self.settings.carry else None
        return self.show(sessions, slate, draws, state)

    def show(
        self, sessions: SessionBatch, slate: Tensor, draws: Draws, state: Tensor | None = None
    ) -> SimulatedStep:
        """Show a `slate` [rows, size]. A perturbed `state` then replaces the sessions' own."""
        assert sessions.slates is not None and sessions.misses is not None
        # The draws depend on the step's place in the episode, and not on what the policy did.
        steps = self.places[sessions.slot] * MAX_EVENTS + sessions.length
        random = draws(steps, self.slate_size + 2).float()
        item, ranks, ended, responded = self._respond(sessions, slate, random[:, 1:])
        after = replace(
            responded,
            state=sessions.state if state is None else state,
            slates=torch.cat([slate[:, None].int(), sessions.slates[:, :-1]], 1),
            misses=(sessions.misses + 1) * (slate != item[:, None]).all(1),
        ).append(item.masked_fill(sessions.length >= MAX_EVENTS, -1))
        rows = torch.arange(len(sessions), device=slate.device)
        owners, items = [rows], [item]
        skips = (item < 0) & (random[:, 0] < self.settings.churn)
        while after.users is not None and len(moving := rows[ended & self.has_next[after.slot]]):
            part = self._next_session(after.take(moving), skips[moving])
            after = after.put(moving, part)
            ended[moving] = skips[moving] | (self.lengths[part.slot] == 1)
            owners.append(moving[~skips[moving]])
            items.append(self.first_items[after.slot[owners[-1]]])
            skips[moving] = False
        taken = torch.cat(items)
        later = len(taken) - len(item)  # these first items had no slate before them
        ranks, slate = pad(ranks, (0, later), value=MISS), pad(slate, (0, 0, 0, later), value=-1)
        outcome = Outcome(self.log, ranks, taken.clamp(min=0), self.slate_size, slate)
        return SimulatedStep(
            sessions, after, ended, torch.cat(owners), taken, outcome, self.settings.reward
        )

    def try_actions(self, sessions: SessionBatch, actions: Tensor, draws: Tensor) -> Branches:
        """Show the slate of each of `actions` [rows, n, action] to a copy of the session's user.

        `draws` [rows, n, slate size + 1] are those copies' random numbers. The model takes no step,
        so a branch costs a small part of what `advance` does.
        """
        slate = self.strategy.slates(sessions, actions.clamp(-1, 1), self.slate_size).flatten(0, 1)
        rows = torch.arange(len(sessions), device=slate.device)
        copies = sessions.take(rows.repeat_interleave(actions.shape[1]))
        item, ranks, ended, copies = self._respond(copies, slate, draws.flatten(0, 1))
        outcome = Outcome(self.log, ranks, item.clamp(min=0), self.slate_size, slate)
        branches = (
            compute_rewards(self.settings.reward, outcome, item >= 0),
            ~ended,
            self.summarise(replace(copies, length=copies.length + (item >= 0))),
        )
        return Branches(*(part.unflatten(0, actions.shape[:2]) for part in branches))

    def summarise(self, sessions: SessionBatch) -> Tensor:
        """Return what only a critic reads: `unclicked`, the length and the user's own summary."""
        assert sessions.unclicked is not None
        counts = torch.stack([sessions.unclicked, sessions.length], 1).float().log1p()
        if sessions.hidden is None:
            return counts
        summary = self.user.summarise(sessions.hidden)
        require(
            getattr(summary, "shape", None) == (len(sessions), self.user.summary_size),
            f"{type(self.user).__name__}.summarise must return a tensor [rows, summary_size].",
        )
        return torch.cat([counts, summary.float()], 1)

    def blank_info(self, rows: int, top_k: int) -> dict[str, Tensor]:
        slate = self.lengths.new_full((rows, self.slate_size), -1)
        return {"slate": slate, "target": slate[:, 0].clone(), "clicked": slate[:, 0] >= 0}

    def decision_info(self, sessions: SessionBatch) -> dict[str, Tensor]:
        if (candidates := sessions.get("candidates")) is None:
            candidates = self.model.catalogue.top_k(sessions.state, FROM_MODEL)
        return {"candidates": candidates.long()}

    def _open(self, empty: SessionBatch, skipped: Tensor | None = None) -> SessionBatch:
        """Give sessions with no event their logged first item, unless they are `skipped`."""
        blank = empty.slot.new_full((len(empty), 1), -1, dtype=torch.int32)
        items = self.first_items[empty.slot]
        sessions = replace(
            empty,
            items=blank.repeat(1, MAX_EVENTS),
            slates=blank[..., None].repeat(1, REMEMBERED_SLATES, self.slate_size),
            misses=torch.zeros_like(empty.slot),
            unclicked=torch.zeros_like(empty.slot),
        ).append(items if skipped is None else items.masked_fill(skipped, -1))
        hidden = self.user.start(sessions)
        require(
            hidden is None or (isinstance(hidden, Tensor) and hidden.shape[:1] == items.shape),
            f"{type(self.user).__name__}.start must return a tensor with a row for each session.",
        )
        return replace(sessions, hidden=hidden)

    def _next_session(self, ended: SessionBatch, skipped: Tensor) -> SessionBatch:
        assert ended.items is not None
        is_known = (ended.items >= 0) & (ended.items < self.model.n_items)
        return self._open(ended.next_session(is_known.any(1)), skipped)

    def _respond(
        self, sessions: SessionBatch, slate: Tensor, draws: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, SessionBatch]:
        """Return the items taken, their ranks, which sessions end, and the users' new states."""
        assert sessions.unclicked is not None
        feedback = self.user.respond(sessions, slate, draws)
        if type(self.user) not in (LoggedUser, SimulatedUser):  # checks wait for the device
            feedback = self._checked(feedback, sessions, slate)
        item, clicked, left, hidden = feedback
        return (
            item,
            ((slate == item[:, None]).max(1).indices + 1).where(clicked, MISS),
            left | (item < 0) | (sessions.length + 1 >= MAX_EVENTS),
            replace(sessions, unclicked=(sessions.unclicked + 1) * ~clicked, hidden=hidden),
        )

    def _checked(self, feedback: Feedback, sessions: SessionBatch, slate: Tensor) -> Feedback:
        name, shape = type(self.user).__name__, slate.shape[:1]
        require(
            isinstance(feedback, Feedback)
            and all(isinstance(part, Tensor) and part.shape == shape for part in feedback[:3])
            and not feedback.item.is_floating_point(),
            f"{name}.respond must return a Feedback whose item (an index), clicked and left are "
            f"tensors of shape {tuple(shape)}.",
        )
        hidden = sessions.hidden if feedback.hidden is None else feedback.hidden
        require(
            getattr(hidden, "shape", None) == getattr(sessions.hidden, "shape", None),
            f"{name}.respond must keep the shape of `hidden`: return its first value from `start`.",
        )
        item, clicked = feedback.item.long(), feedback.clicked.bool()
        was_shown = (slate == item[:, None]).any(1) & (item >= 0)
        require(
            bool(((item >= -1) & (item < self.log.n_items) & (was_shown | ~clicked)).all()),
            f"{name}.respond gave an item that the log lacks, or a click on one that was not "
            "shown: give -1 or an index into `item_ids`, and click only items of the slate.",
        )
        return Feedback(item, clicked, feedback.left.bool(), hidden)


def summary_size(settings: EnvSettings) -> int:
    """Return the number of columns of `Simulator.summarise`, or 0 in replay."""
    return 2 + user_class(settings).summary_size if settings.simulated else 0


def user_class(settings: EnvSettings) -> type[User]:
    """Return the settings' user, which is imported if it is given by its path."""
    user = settings.user
    kind: Any = given_object("user", user) if isinstance(user, str) else user
    require(
        isinstance(kind, type) and issubclass(kind, User),
        f"user must be a subclass of hgru_gym.User, or its import path; it is {user!r}.",
    )
    return kind
