"""An agent for the simulator. As in SlateQ (Ie et al., 2019), a slate's worth is the mean worth
of the items that the user may take, so every event teaches it, clicked or not.

It learns all from its own episodes: how the user chooses, what a slate does to that, what an item
earns, whether the session then ends, and what the rest of it is worth.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, embedding, pad

from hgru_gym.envs.simulator.dynamics import Event, Simulation
from hgru_gym.envs.simulator.shortlist import COLUMNS, Lister

# What it predicts of each item, in a state.
_HEADS = 5
_APPEAL, _EARNS_SHOWN, _EARNS_UNSHOWN, _ENDS, _LEADS_TO = range(_HEADS)
_WIDTH, _RANK = 128, 16
_STEP_SCALES = (2.0, 4.0, 8.0, 16.0, 32.0, 64.0)
_CHOICE_WEIGHT, _END_WEIGHT, _WORTH_WEIGHT = 0.2, 4.0, 10.0  # beside 1 for the reward's error


class View(NamedTuple):
    """What the recommender sees at a decision, a row each."""

    inputs: Tensor  # [rows, 2H + steps]
    items: Tensor  # [rows, candidates]
    cues: Tensor  # [rows, 2, candidates] the model's log-probability; is it a recent item

    @classmethod
    def of(cls, simulation: Simulation) -> "View":
        (visits, states, _), shortlist = simulation.position, simulation.shortlist
        first = simulation.world.lister.first_states[visits.slot]
        steps = torch.stack([(visits.seen / -scale).exp() for scale in _STEP_SCALES], 1)
        cues = torch.stack([shortlist.logp, shortlist.columns[:, list(COLUMNS).index("recent")]], 1)
        return cls(torch.cat([states, first, steps], 1), shortlist.items, cues)


class Planner(nn.Module):
    """Starts from the means of a sample of the neutral policy's `inputs` and `events`.

    Rewards are counted in the sample's typical one, so their scale does not matter.
    """

    liking = 0.01  # a click's bonus, as a share of a typical state's worth

    def __init__(self, lister: Lister, gamma: float, inputs: Tensor, events: Event) -> None:
        super().__init__()
        self.gamma, self._unit = gamma, float(events.reward.abs().mean()) or 1.0
        self._mean, self._spread = inputs.mean(0), 2 * inputs.std(0).clamp(min=0.1)
        ending = events.terminated.float().mean().clamp(1e-3, 0.9)
        self._horizon, reward = 1 / (1 - gamma * (1 - ending)), events.reward.mean() / self._unit
        vectors = lister.model.network.output_embeddings
        vectors = (vectors - vectors.mean(0)) / vectors.std().clamp(min=1e-6)
        vectors = pad(vectors, (0, 0, 0, len(lister.item_facts) - len(vectors)))
        facts = lister.item_facts - lister.item_facts.mean(0)
        self._facts = torch.cat([vectors / 4, facts * 4], 1)
        self.of_state, self.of_item = (
            nn.Sequential(nn.Linear(size, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, outputs))
            for size, outputs in (
                (inputs.shape[1], 2 + _HEADS * (_RANK + 1)),
                (self._facts.shape[1], _RANK + _HEADS),
            )
        )
        self.quirks = nn.Parameter(torch.zeros(len(vectors), _HEADS))
        self.log_pull, self.trust = map(nn.Parameter, (torch.zeros(()), torch.tensor([1.0, 0.0])))
        self.to(inputs.device)
        for weights in self.of_state[-1].parameters():
            nn.init.zeros_(weights)
        # The items' factors stay random, or the state's would get no gradient.
        for weights in self.of_item[-1].parameters():
            nn.init.zeros_(weights[_RANK:])
        self._usual_worth, self._usual = reward, inputs.new_zeros(_HEADS, 1, 1)
        self._usual[[_EARNS_SHOWN, _EARNS_UNSHOWN]], self._usual[_ENDS] = reward, ending.logit()

    @torch.no_grad()
    def slate(self, view: View, size: int) -> Tensor:
        """The candidates [rows, size] that add most to a slate's worth."""
        worth, _, heads = self._predict(view.inputs, view.items)
        chances = (self.trust @ view.cues + heads[_APPEAL]).softmax(1)
        change = self._later(worth, heads) - worth[:, None]
        shown = heads[_EARNS_SHOWN] + change + self.liking * self._horizon
        gains = chances * (self.log_pull.exp() * shown - heads[_EARNS_UNSHOWN] - change)
        best = gains.masked_fill(view.items < 0, -torch.inf).topk(size).indices
        return view.items.gather(1, best)

    def loss(self, view: View, event: Event, following: View) -> Tensor:
        items = torch.cat([view.items, event.item[:, None]], 1)
        worth, others, heads = self._predict(view.inputs, items)
        shown = (view.items[..., None] == event.slate[:, None]).any(2)
        appeal = self.trust @ view.cues + heads[_APPEAL, :, :-1] + self.log_pull * shown
        appeal = torch.cat([appeal.masked_fill(view.items < 0, -torch.inf), others[:, None]], 1)
        # The first match is the item's place, which is the last if it was no candidate.
        choice = cross_entropy(appeal, (items == items[:, -1:]).byte().argmax(1))
        taken, reward = heads[..., -1:], event.reward / self._unit
        earns = taken[_EARNS_SHOWN, :, 0].where(event.clicked, taken[_EARNS_UNSHOWN, :, 0])
        loss = _CHOICE_WEIGHT * choice + (earns - reward).square().mean()
        with torch.no_grad():
            expected = reward + self._later(worth, taken)[:, 0]
            next_worth = self._worth(self._of_state(following.inputs))
        errors = (worth - expected).square()
        if self.gamma:
            led_to = self._led_to(worth.detach(), taken)[:, 0]
            errors = errors + (led_to - next_worth).square() * ~event.terminated
            ends = binary_cross_entropy_with_logits(taken[_ENDS, :, 0], event.terminated.float())
            loss = loss + _END_WEIGHT * ends
        return loss + _WORTH_WEIGHT * errors.mean() / self._horizon**2

    def _predict(self, inputs: Tensor, items: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state's worth [rows], the appeal of all other items together [rows], and the
        predictions [heads, rows, n] for `items` [rows, n]."""
        distinct, places = items.clamp(min=0).unique(return_inverse=True)
        table = self.of_item(self._facts[distinct]) + pad(self.quirks[distinct], (_RANK, 0))
        rows, out = embedding(places, table), self._of_state(inputs)
        weights, bias = out[:, 2:].view(len(out), _HEADS, -1).split(_RANK, 2)
        heads = torch.baddbmm(bias, weights, rows[..., :_RANK].mT) + rows[..., _RANK:].mT
        return self._worth(out), out[:, 1], heads.transpose(0, 1) + self._usual

    def _of_state(self, inputs: Tensor) -> Tensor:
        return self.of_state((inputs - self._mean) / self._spread)

    def _worth(self, out: Tensor) -> Tensor:
        return (out[:, 0] + self._usual_worth) * self._horizon

    def _led_to(self, worth: Tensor, heads: Tensor) -> Tensor:
        """The worth of the state after each item, if the session goes on."""
        return worth[:, None] + heads[_LEADS_TO] * self._horizon

    def _later(self, worth: Tensor, heads: Tensor) -> Tensor:
        return self.gamma * (-heads[_ENDS]).sigmoid() * self._led_to(worth, heads)
