"""The simulator: the recommender shows a slate, and a `User` responds to it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hgru_gym.envs.dynamics import Draws, Dynamics
from hgru_gym.envs.rewards import Outcome, compute_rewards, import_given
from hgru_gym.envs.settings import SimulatorSettings
from hgru_gym.envs.users import MAX_EVENTS, Feedback, User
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


class Simulator(Dynamics):
    """Sessions that start as logged ones do, with their user, past, time and first item."""

    settings: SimulatorSettings

    def __init__(self, trace: Trace, sessions: np.ndarray, settings: SimulatorSettings) -> None:
        log, tensor = trace.log, trace.model.tensor
        first_events = log.session_offsets[sessions]
        times = None if log.event_times is None else log.times[first_events]
        super().__init__(trace, sessions, settings, times=times, state_cache={})
        self.slate_size = min(settings.slate_size, self.model.n_items)
        self.user = _user_class(settings.user)(settings)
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
        feedback = self._checked(self.user.respond(sessions, slate, random[:, 1:]), sessions, slate)
        item, clicked = feedback.item, feedback.clicked
        after = replace(
            sessions,
            state=sessions.state if state is None else state,
            slates=torch.cat([slate[:, None].int(), sessions.slates[:, :-1]], 1),
            misses=(sessions.misses + 1) * ~clicked,
            hidden=feedback.hidden,
        ).append(item.masked_fill(sessions.length >= MAX_EVENTS, -1))
        ended = feedback.left | (item < 0) | (after.length >= MAX_EVENTS)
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
        ranks = ((slate == item[:, None]).max(1).indices + 1).where(clicked, MISS)
        outcome = Outcome(
            self.log,
            torch.nn.functional.pad(ranks, (0, later), value=MISS),
            taken.clamp(min=0),
            self.slate_size,
            torch.nn.functional.pad(slate, (0, 0, 0, later), value=-1),
        )
        events = torch.cat(owners), taken, outcome
        return SimulatedStep(sessions, after, ended, *events, self.settings.reward)

    def blank_info(self, top_k: int) -> dict[str, np.ndarray]:
        slate = np.full(self.slate_size, -1)
        return {"slate": slate, "target": np.array(-1), "clicked": np.array(False)}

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


def _user_class(user: type[User] | str) -> type[User]:
    kind = import_given("user", user) if isinstance(user, str) else user
    require(
        isinstance(kind, type) and issubclass(kind, User),
        f"user must be a subclass of hgru_gym.User, or its import path; it is {user!r}.",
    )
    return kind
