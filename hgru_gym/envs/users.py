"""Users, who respond to a slate."""

from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.errors import require, require_range
from hgru_gym.sessions import SessionBatch

MAX_EVENTS = 201  # in a simulated session, with its first one


class Feedback(NamedTuple):
    """What the users did with a slate. Each tensor has a row for each session.

    Attributes:
        item: The item taken, or -1 for a user who gives up and leaves with nothing.
        clicked: Whether the item was taken from the slate.
        left: Whether the session ends after this.
        hidden: The user's new private state, if it has changed.

    Examples:
        ```python
        import torch

        import hgru_gym

        # The first user clicks item 7 and stays, and the second gives up.
        clicked = torch.tensor([True, False])
        feedback = hgru_gym.Feedback(item=torch.tensor([7, -1]), clicked=clicked, left=~clicked)
        ```
    """

    item: Tensor
    clicked: Tensor
    left: Tensor
    hidden: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class UserSettings:
    """What is assumed about the simulated user. A log without impressions cannot tell these.

    Args:
        impatience: After a miss, the user leaves with this probability times the misses in a row.
        attention: The probability that the user looks at each position of the slate. By default
            it is 1 / log2(1 + p) at position p, counted from 1.
        churn: If episodes span sessions, the probability that a user who gave up skips their next
            session.
    """

    impatience: float = 0.02
    attention: tuple[float, ...] | None = None
    churn: float = 0.2

    def __post_init__(self) -> None:
        require_range(self, "impatience churn", 0, 1)
        if self.attention is not None:
            given = tuple(self.attention) if np.iterable(self.attention) else ()
            require(
                bool(given) and all(isinstance(p, Real) and 0 <= float(p) <= 1 for p in given),
                "attention is a list of probabilities, one for each position of the slate.",
            )
            object.__setattr__(self, "attention", given)


class User:
    """A model of how users respond to slates. Subclass it, and write `respond`.

    One object serves every env, so it must keep no state of its own. Return any state as
    `Feedback.hidden`, and take all random numbers from `draws`: policies are then compared with
    common random numbers, and envs can be seeded and pickled.

    Attributes:
        summary_size: The number of columns that `summarise` returns.

    Examples:
        ```python
        import gymnasium as gym

        import hgru_gym


        class Browser(hgru_gym.User):
            # Clicks the top item or gives up, and leaves after three clicks at the latest.
            summary_size = 1

            def start(self, sessions):
                return sessions.length.new_full((len(sessions), 1), 3)

            def respond(self, sessions, slate, draws):
                clicked, budget = draws[:, 0] < 0.9, sessions.hidden - 1
                item = slate[:, 0].where(clicked, -1)
                return hgru_gym.Feedback(item, clicked, left=budget[:, 0] == 0, hidden=budget)

            def summarise(self, hidden):
                return hidden / 3


        env = gym.make("HGRU4REC-Sim-v1", run="runs/shop", user=Browser)
        env.reset(seed=0)
        print(env.step(env.unwrapped.neutral_action)[4]["clicked"])
        ```
    """

    summary_size = 0

    def __init__(self, settings: UserSettings) -> None:
        self.settings = settings

    def start(self, sessions: SessionBatch) -> Tensor | None:
        """Return the private state [rows, ...] of users who have just taken their first item."""
        return None

    def respond(self, sessions: SessionBatch, slate: Tensor, draws: Tensor) -> Feedback:
        """Return what each user does.

        Args:
            sessions: The sessions so far. `sessions.hidden` is the users' private state.
            slate: The items shown [rows, size], best first. Padding is -1.
            draws: Uniform random numbers [rows, size + 1] in [0, 1).
        """
        raise NotImplementedError

    def summarise(self, hidden: Tensor) -> Tensor:
        """Return a few numbers [rows, summary_size] that describe the private state.

        A critic reads them in training, which lowers its variance. No policy does.
        """
        return hidden.new_zeros(len(hidden), 0)


class LoggedUser(User):
    """Takes the logged items in order, whatever is shown. Replay is the fast path for this user.

    The private state lists the items that the user still wants, and -1 for the others.

    Examples:
        ```python
        import gymnasium as gym

        import hgru_gym

        env = gym.make("HGRU4REC-Sim-v1", run="runs/shop", user=hgru_gym.LoggedUser)
        env.reset(seed=0)
        print(env.step(env.action_space.sample())[4]["target"])  # the same for every action
        ```
    """

    summary_size = 1

    def summarise(self, hidden: Tensor) -> Tensor:
        return (hidden >= 0).sum(1, keepdim=True).float().log1p()

    def start(self, sessions: SessionBatch) -> Tensor:
        source, slot = sessions.source, sessions.slot[:, None]
        lengths = torch.arange(1, MAX_EVENTS, device=slot.device).minimum(source.lengths[slot])
        return source.next_items[source.first_rows[slot] + lengths]

    def respond(self, sessions: SessionBatch, slate: Tensor, draws: Tensor) -> Feedback:
        item = _next_wanted(sessions)
        return _take(sessions, item, (slate == item[:, None]).any(1) & (item >= 0))


class SimulatedUser(LoggedUser):
    """Wants the items of a real session, clicks one on seeing it, and gives up after misses.

    Examples:
        ```python
        import gymnasium as gym

        import hgru_gym

        user = {"user": hgru_gym.SimulatedUser, "impatience": 0.1, "attention": [1, 0.5, 0.25]}
        env = gym.make("HGRU4REC-Sim-v1", run="runs/shop", slate_size=3, **user)
        env.reset(seed=0)
        info = env.step(env.unwrapped.neutral_action)[4]
        print(info["slate"], info["target"], info["clicked"])
        ```
    """

    def respond(self, sessions: SessionBatch, slate: Tensor, draws: Tensor) -> Feedback:
        assert sessions.hidden is not None and sessions.unclicked is not None
        size = slate.shape[1]
        looked = draws[:, :size] < attention_weights(size, slate.device, self.settings.attention)
        wanted = (slate.int()[:, :, None] == sessions.hidden[:, None]).any(2) & (slate >= 0)
        clicked, position = (looked & wanted).max(1, keepdim=True)
        gives_up = draws[:, size] < self.settings.impatience * (sessions.unclicked + 1)
        found = _next_wanted(sessions).masked_fill(gives_up, -1)
        item = slate.gather(1, position)[:, 0].where(clicked[:, 0], found)
        return _take(sessions, item, clicked[:, 0])


@cache  # copying to an accelerator would wait for it
def attention_weights(size: int, device: torch.device, given: tuple | None = None) -> Tensor:
    """Return the probability of looking at each position p: as `given`, or 1 / log2(1 + p)."""
    with torch.inference_mode(False):
        weights = given[:size] if given else 1 / np.log2(2 + np.arange(size))
        return torch.tensor(weights, dtype=torch.float32, device=device)


def _next_wanted(sessions: SessionBatch) -> Tensor:
    assert sessions.hidden is not None
    return sessions.hidden.gather(1, (sessions.hidden >= 0).max(1, True).indices)[:, 0].long()


def _take(sessions: SessionBatch, item: Tensor, clicked: Tensor) -> Feedback:
    """Cross `item` off the wanted items, once. The user leaves on wanting nothing more."""
    assert sessions.hidden is not None
    first = (sessions.hidden == item.int()[:, None]).max(1, True).indices
    wanted = sessions.hidden.scatter(1, first, -1)
    return Feedback(item, clicked, (item < 0) | (wanted.amax(1) < 0), wanted)
