"""When a simulated session ends: a logistic model of the user's state and the step."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from hgru_gym.data.log import ranges
from hgru_gym.errors import require
from hgru_gym.model.trace import Trace

LONGEST_SESSION = 1000
_FITTED_EVENTS = 250_000
# Each of the first steps has odds of its own, and later ones share theirs with more and more.
_STEP_EDGES = np.array([*range(3, 33), 40, 50, 64, 80, 100, 128, 200, 400])
_STEP_PENALTY = 1.0
_PENALTIES = (1e4, 2e3, 400.0, 80.0, 16.0)  # on the standardised state's weights
_HELD_USERS = 5  # one user in so many is held out, to choose the penalty
_CLEAR_GAIN = 3.0  # standard errors by which the state must beat the step alone
_NEWTON_STEPS, _SETTLED = 12, 1e-2


class Ends(NamedTuple):
    weights: Tensor  # [H]
    step_odds: Tensor  # [the longest session + 1] log-odds, by the events so far

    def chances(self, states: Tensor, seen: Tensor) -> Tensor:
        """That each row's session ends now. None outlasts the longest that was fitted."""
        longest = len(self.step_odds) - 1
        odds = (states * self.weights).sum(1) + self.step_odds[seen.clamp(max=longest)]
        return odds.sigmoid().where(seen < longest, 1)


def fit_ends(trace: Trace) -> tuple[Ends, dict[str, float]]:
    """Fitted on the training sessions, with the log-losses of held-out users.

    The state counts only if it clearly helps there. Otherwise its weights would be noise, which
    an agent could learn to exploit.
    """
    log, tensor = trace.log, trace.model.tensor
    sessions = log.thin(log.with_targets(log.sessions("train")), _FITTED_EVENTS)
    require(len(sessions) > 0, "No training session has two events, so none can be simulated.")
    lengths = log.session_lengths[sessions]
    seen, owners = ranges(np.ones_like(lengths), lengths), np.repeat(sessions, lengths)
    asked = (seen > 1) & (seen <= LONGEST_SESSION)  # a simulated session has at least two events
    states, seen, owners = trace.states(sessions)[tensor(asked)], seen[asked], owners[asked]
    mean, spread = states.mean(0), states.std(0, correction=0).clamp(min=1e-3)
    steps = _step_inputs(tensor(seen))
    inputs = torch.cat([steps, states.sub_(mean).div_(spread)], 1)
    ended = tensor(seen == log.session_lengths[owners]).float()
    held = tensor(log.session_users[owners] % _HELD_USERS == 0)
    penalty, losses = _choose_penalty(inputs, ended, held, steps.shape[1])
    weights = _logistic(inputs, ended, steps.shape[1], penalty)
    by_step, by_state = weights[: steps.shape[1]], weights[steps.shape[1] :] / spread
    every_step = _step_inputs(torch.arange(seen.max() + 1, device=states.device))
    return Ends(by_state, every_step @ by_step - mean @ by_state), losses


def _step_inputs(seen: Tensor) -> Tensor:
    bins = torch.bucketize(seen, seen.new_tensor(_STEP_EDGES), right=True)
    own = one_hot(bins, len(_STEP_EDGES) + 1).float()
    return torch.cat([torch.ones_like(own[:, :1]), own], 1)


def _choose_penalty(
    inputs: Tensor, ended: Tensor, held: Tensor, steps: int
) -> tuple[float, dict[str, float]]:
    if held.all() or not held.any():
        return np.inf, {}
    fitted, held_inputs, weights, losses = (inputs[~held], ended[~held]), inputs[held], None, {}
    for penalty in (np.inf, *_PENALTIES):
        weights = _logistic(*fitted, steps, penalty, weights)
        losses[penalty] = binary_cross_entropy_with_logits(
            held_inputs @ weights, ended[held], reduction="none"
        )
    best = min(losses, key=lambda penalty: float(losses[penalty].mean()))
    gains = losses[np.inf] - losses[best]
    if not gains.mean() > _CLEAR_GAIN * gains.std(correction=0) / len(gains) ** 0.5:
        best = np.inf
    return best, {"step_alone": float(losses[np.inf].mean()), "fitted": float(losses[best].mean())}


def _logistic(
    inputs: Tensor, ended: Tensor, steps: int, penalty: float, start: Tensor | None = None
) -> Tensor:
    """Newton's method. The first `steps` inputs are the step's; at infinity only those count."""
    weights = inputs.new_zeros(inputs.shape[1]) if start is None else start.clone()
    if start is None:
        weights[0] = ended.mean().logit(1e-6)
    used = inputs[:, :steps] if penalty == np.inf else inputs
    own = weights[: used.shape[1]]
    penalties = torch.full_like(own, _STEP_PENALTY)
    penalties[0], penalties[steps:] = 1e-3, penalty

    def loss(weights: Tensor) -> Tensor:
        fit = binary_cross_entropy_with_logits(used @ weights, ended, reduction="sum")
        return fit + penalties @ weights.square() / 2

    for _ in range(_NEWTON_STEPS):
        chances = (used @ own).sigmoid()
        slope = (chances - ended) @ used + penalties * own
        curvature = used.T @ (used * (chances * (1 - chances))[:, None]) + penalties.diag()
        move, before = torch.linalg.solve(curvature.double(), slope.double()).float(), loss(own)
        while (gain := before - loss(own - move)) < -_SETTLED:
            move /= 2
        own -= move
        if gain < _SETTLED * len(own):
            break
    return weights
