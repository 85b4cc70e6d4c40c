"""Trains the ranker in replay: by cross-entropy, and then from rewards by a policy gradient."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hgru_gym._support.devices import one_thread
from hgru_gym.agents.ddpg import descend
from hgru_gym.agents.learners import Learner
from hgru_gym.agents.networks import Ranker
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.strategies.rerankers import slate_action

_PASSES = 8  # a small log gets smaller batches, so that it is seen about this often
_LEAST_BATCH = 32
_NEGATIVES = 23  # on `valid` these do as well as all the candidates, at under half the cost
# Weight decay acts as a fixed prior, so it is the stronger the fewer decisions there are. Over all
# the updates, at the first learning rate, it sums to this many decisions over their number.
_PRIOR_DECISIONS = 200_000
_MAX_DECAY = 0.03  # in one update
_FEATURE_DROPOUT = 0.5
_POLICY_BATCH_SHARE = 4  # a decision with its group costs this many times more than one without
_MIN_LOGP = -30


class RankerLearner(Learner):
    """Fits the ranker to the logged next items, and then improves its slates by their rewards.

    The second phase is REINFORCE with a Plackett-Luce policy. It samples a group of slates on each
    decision, whose mean reward is the baseline, and reads nothing but those rewards.
    """

    def _set_up(self, rank: int, world_size: int) -> None:
        settings, ranker = self.settings, self.ddpg.actor
        assert isinstance(ranker, Ranker)
        self._ranker = ranker
        self._decisions = self.pool.replay.decisions()
        self._supervised_rounds = settings.supervised_epochs * settings.rounds // settings.epochs
        self._updates_per_round = max(1, settings.rows // settings.batch_size)
        is_target = self._decisions["candidates"] == self._decisions["targets"][:, None]
        is_held, self._target_places = is_target.max(1)
        # Cross-entropy has nothing to learn where the next item is no candidate.
        held = is_held.nonzero()[:, 0]
        self._supervised_rounds *= len(held) > 0
        updates = self._supervised_rounds * self._updates_per_round
        size = max(_PASSES * len(held) // max(updates, 1), _LEAST_BATCH)
        size = min(size, settings.batch_size, settings.rows)
        # A resumed stage draws the same order here, before its generator is restored.
        passes = [
            held[torch.randperm(len(held), generator=self._generator, device=self._device)]
            for _ in range(updates * size // max(len(held), 1) + 1)
        ]
        self._batches = torch.cat(passes).split(size)
        self._decay = min(_PRIOR_DECISIONS / max(len(held) * updates, 1), _MAX_DECAY)

    @one_thread()
    def run_round(self) -> Tensor:
        settings, switch = self.settings, self._supervised_rounds
        if self.rounds < switch:
            share = self._anneal(self.rounds / switch, settings.supervised_rate)
            update: Callable = partial(self._imitate, share * self._decay)
        else:
            self._anneal((self.rounds - switch) / (settings.rounds - switch), settings.group_rate)
            update = self._reinforce
        figures = []
        for _ in range(self._updates_per_round):
            reward, loss = update()
            loss = descend(loss, self._optimizers[0])
            figures.append(torch.stack([reward, torch.zeros_like(loss), loss]))
            self.updates += 1
        self.rounds += 1
        return torch.stack(figures).mean(0)

    def _imitate(self, decay: float) -> tuple[Tensor, Tensor]:
        """Decay the weights. Return a zero reward, as none is read, and a sampled softmax loss."""
        for weights in self._ranker.parameters():
            weights.data.mul_(1 - decay)
        rows = self._batches[self.updates]
        self.steps += len(rows)
        columns, features = self._ranker.split(actor_inputs(self._decisions.take(rows)))
        target = self._target_places[rows, None]
        # Negatives are drawn by the square root of the prior, one from each stratum.
        proposal = (self._ranker.prior @ columns / 2).scatter_(1, target, -torch.inf).softmax(1)
        strata = torch.arange(_NEGATIVES, device=self._device) + self._uniform(len(rows), 1)
        negatives = torch.searchsorted(proposal.cumsum(1), strata / _NEGATIVES)
        places = torch.cat([target, negatives.clamp_(max=proposal.shape[1] - 1)], 1)
        expected_counts = (_NEGATIVES * proposal).scatter_(1, target, 1).gather(1, places)
        mean = self._ranker.mean[columns.shape[1] :]
        is_kept = self._uniform(*features.shape) > _FEATURE_DROPOUT
        features = mean + (features - mean) * is_kept / (1 - _FEATURE_DROPOUT)
        chosen = columns.gather(2, places[:, None].expand(-1, columns.shape[1], -1))
        logits = self._ranker.logits(chosen, features) - expected_counts.log()
        loss = cross_entropy(logits, torch.zeros_like(rows))
        return loss.new_zeros(()), loss

    def _reinforce(self) -> tuple[Tensor, Tensor]:
        """Return the mean reward of slates that were sampled for a batch, and REINFORCE's loss."""
        settings = self.settings
        size = -(-min(settings.rows, settings.batch_size) // _POLICY_BATCH_SHARE)
        self.steps += size
        count = len(self._decisions)
        rows = torch.randint(count, (size,), generator=self._generator, device=self._device)
        sessions = self._decisions.take(rows)
        logits = self._ranker.logits(*self._ranker.split(actor_inputs(sessions)))
        logp = logits.masked_fill(sessions["candidates"] < 0, -torch.inf).log_softmax(1)
        logp = logp.clamp(min=_MIN_LOGP)
        with torch.no_grad():
            # Sorting by log-probability plus Gumbel noise samples from Plackett-Luce.
            uniform = self._uniform(size, settings.group_size, logp.shape[1]).clamp_(min=1e-20)
            noisy = logp[:, None].nan_to_num() - uniform.log_().neg_().log_()
            rewards = self.pool.replay.try_actions(sessions, slate_action(noisy))
            scaled = self._scaled(rewards)
            slates = noisy.topk(settings.env.reward_cutoff).indices
        advantages = scaled - scaled.mean(1, keepdim=True)
        return rewards.mean(), -(advantages * slate_log_probs(logp, slates)).mean()

    def _uniform(self, *shape: int) -> Tensor:
        return self._ranker.mean.new_empty(shape).uniform_(generator=self._generator)


def slate_log_probs(logp: Tensor, slates: Tensor) -> Tensor:
    """Return the Plackett-Luce log-probabilities [rows, n] of ordered `slates` [rows, n, k].

    `logp` [rows, candidates] holds the log-probabilities of the first position.
    """
    every = logp[:, None].expand(*slates.shape[:2], -1)
    shown = every.gather(2, slates)
    is_left = torch.ones_like(every).scatter_(2, slates, 0)
    # Summed from the end, since one minus what was drawn would lose the small probabilities.
    remaining = shown.exp().flip(2).cumsum(2).flip(2) + is_left @ logp.exp()[..., None]
    return (shown - remaining.log()).sum(2)
