"""Measures a reward's scale on made-up rankings of real targets, before training starts."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import Log
from hgru_gym.envs.rewards import ACCURACY, Outcome, compute_rewards
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.errors import require

_ROWS, _BLOCK_ROWS = 1 << 16, 1 << 13
_FIRST_RANK_SHARE = 0.15
_TAIL = 0.001
_UNIT = 3  # standard deviations, which is about 1 for the accuracy rewards
_LEAST_LIMIT = 10  # units


class RewardNormalizer(NamedTuple):
    """Scales and clips rewards, so that training is the same in any currency.

    Attributes:
        unit: The reward's usual size.
        limit: Where scaled rewards are clipped, so that no single outlier decides an update.
        digest: For a user's function, a digest of what it returns. It changes with any helper or
            table that the function reads, and not with a comment.
    """

    unit: float = 1.0
    limit: float = np.inf
    digest: str | None = None

    @classmethod
    def of(cls, settings: EnvSettings, log: Log, device: torch.device) -> "RewardNormalizer":
        """Measure the reward of `settings`."""
        if settings.reward in ACCURACY:
            return cls()
        rewards = _sample_rewards(settings, log, device)
        usual = rewards.clip(*np.quantile(rewards, [_TAIL, 1 - _TAIL]))
        unit = float(_UNIT * (usual.std() or rewards.std())) or 1.0
        limit = max(_LEAST_LIMIT, float(np.abs(usual if usual.std() else rewards).max()) / unit)
        # Sums to five digits, so that another machine's rounding gives the same.
        sums = " ".join(f"{total:.4e}" for total in rewards.sum(1))
        digest = hashlib.sha256(sums.encode()).hexdigest()[:12]
        return cls(unit, limit, digest if settings.has_own_reward else None)

    def require_same(self, digest: str | None, subject: str) -> None:
        """Raise if `subject` was stored with another `digest`."""
        require(
            digest == self.digest,
            f"{subject} was made with a reward of the same name that returned other values: "
            "restore that function, or delete the file to train for this one.",
        )

    def scaled(self, rewards: Tensor) -> Tensor:
        """Return `rewards` as they are learned from."""
        return (rewards / self.unit).clamp(-self.limit, self.limit)


UNSCALED = RewardNormalizer()


def _sample_rewards(settings: EnvSettings, log: Log, device: torch.device) -> np.ndarray:
    """Return the rewards [blocks, rows] of random ranks."""
    rng, events = np.random.RandomState(0), log.events(log.sessions("agent"))
    events = np.resize(rng.permutation(events), _ROWS)
    targets, size = log.items[events].astype(np.int64), min(settings.reward_cutoff, log.n_items)
    ranks = rng.geometric(_FIRST_RANK_SHARE, _ROWS).clip(max=settings.deepest_rank + 1)

    def earn(rank: Tensor, target: Tensor, event: Tensor) -> Tensor:
        def slate() -> Tensor:
            others = torch.as_tensor(rng.choice(targets, (_BLOCK_ROWS, size)), device=device)
            places = torch.arange(1, size + 1, device=device)
            return torch.where(places == rank[:, None], target[:, None], others)

        outcome = Outcome(log, rank, target, settings.reward_cutoff, slate, event)
        return compute_rewards(settings.reward, outcome)

    blocks = (torch.tensor(x, device=device).split(_BLOCK_ROWS) for x in (ranks, targets, events))
    with seeded_init(0):
        return torch.stack(list(map(earn, *blocks))).cpu().double().numpy()
