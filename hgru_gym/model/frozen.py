"""A trained HGRU4REC replaying a log."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.data.log import Log, chunks, offsets
from hgru_gym.model.hgru4rec.network import HGRU4REC
from hgru_gym.model.hgru4rec.packing import Packing
from hgru_gym.model.rule_tables import RuleTables
from hgru_gym.model.settings import ModelSettings
from hgru_gym.ranking import Catalogue, require_finite

CHUNK_EVENTS = 1 << 14


class FrozenModel:
    """Weights that no longer change, the rules of the sessions that they were trained on, and
    what follows from the weights alone."""

    def __init__(self, network: HGRU4REC, rules: RuleTables | None = None) -> None:
        self.network = network.requires_grad_(False)
        self.device, self.hidden_size = network.items.device, network.hidden_size
        self.rules = rules and RuleTables(*(table.to(self.device) for table in rules))

    @classmethod
    def from_state(
        cls, state: Mapping[str, np.ndarray], settings: ModelSettings, device: str | torch.device
    ) -> "FrozenModel":
        tensors = {key: torch.from_numpy(value) for key, value in state.items()}
        rules = RuleTables(*(tensors.pop(f"rules.{name}") for name in RuleTables._fields))
        network = HGRU4REC(0, settings)
        network.items.data = tensors["items"]
        network.load_state_dict(tensors)
        return cls(network.to(device), rules)

    def state(self) -> dict[str, Tensor]:
        assert self.rules is not None
        rules = {f"rules.{name}": table for name, table in self.rules._asdict().items()}
        return self.network.state_dict() | rules

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.network.output_embeddings, self.network.output_bias)

    @cached_property
    def directions(self) -> Tensor:
        """[items, H] The change of state that raises an item's score by 3 and, in the
        least-squares sense, moves the others' little. Likely rivals count for more."""
        assert self.rules is not None
        embeddings = self.network.output_embeddings
        weights = (1 + self.rules.before_counts.sum(1, keepdim=True)).sqrt()
        weights /= weights.sum()
        centred = embeddings - weights.T @ embeddings
        covariance = (centred.T @ (weights * centred)).double()
        covariance.diagonal().add_(0.05 * covariance.diagonal().mean() + 1e-12)
        directions = centred @ covariance.inverse().float()
        return directions.mul_(3 / (directions * centred).sum(1, keepdim=True).clamp(min=1e-6))

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def run(self, items: np.ndarray, lengths: np.ndarray, first: Tensor, users: Tensor) -> Tensor:
        """The state [events, H] after each of `items`, which are sessions laid end to end."""
        packing = Packing.of(lengths)
        places, order = packing.positions(offsets(lengths)), self.tensor(packing.order)
        packed = self.network.run(
            self.network.embed(self.tensor(items[places])),
            torch.from_numpy(packing.batch_sizes),
            self.tensor(packing.slots),
            first[order],
            users[order],
        )
        return torch.empty_like(packed).index_copy_(0, self.tensor(places), packed)


class Replay:
    """The unperturbed states of a log's sessions. Each user is replayed once, when first needed."""

    def __init__(self, model: FrozenModel, log: Log) -> None:
        self.model, self.log = model, log
        self._chunk = batch_size(CHUNK_EVENTS, model.device)
        self._user_states = model.network.items.new_empty(len(log.session_users), model.hidden_size)
        self._user_states[model.tensor(log.user_offsets[:-1])] = 0
        self._known = np.zeros(log.n_users, np.int64)  # the user's last session with a known state

    def starts(self, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The first session state and the user state [sessions, H] of each session."""
        self._catch_up(sessions)
        return self._starts(sessions)

    def states(self, sessions: np.ndarray) -> Tensor:
        """The state [events, H] after each event of `sessions`."""
        self._catch_up(sessions)
        lengths = self.log.session_lengths[sessions]
        bounds = offsets(lengths)
        states = self._user_states.new_empty(bounds[-1], self.model.hidden_size)
        for part in chunks(lengths, self._chunk):
            states[bounds[part.start] : bounds[part.stop]] = self._run(sessions[part])
        return states

    def target_states(self, sessions: np.ndarray) -> Tensor:
        """The state [targets, H] from which each target of `sessions` is ranked."""
        last = offsets(self.log.session_lengths[sessions])[1:] - 1
        states = self.states(sessions)
        return states.index_select(0, self.model.tensor(np.delete(np.arange(len(states)), last)))

    def ranks(self, sessions: np.ndarray) -> Tensor:
        """The frozen model's rank of each target of `sessions`."""
        require_finite(self.model.network.items)
        ranks = [self.model.tensor(np.zeros(0, np.int64))]
        for part in chunks(self.log.session_lengths[sessions], 16 * CHUNK_EVENTS):
            targets = self.model.tensor(self.log.items[self.log.targets(sessions[part])]).long()
            states = self.target_states(sessions[part])
            require_finite(states)
            ranks.append(self.model.catalogue.rank(states, targets))
        return torch.cat(ranks)

    def _starts(self, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        users = self._user_states.index_select(0, self.model.tensor(sessions))
        has_past = self.model.tensor(self.log.session_numbers[sessions] > 0)
        return self.model.network.start_session(users) * has_past[:, None], users

    def _run(self, sessions: np.ndarray) -> Tensor:
        items, lengths = (
            self.log.items[self.log.events(sessions)],
            self.log.session_lengths[sessions],
        )
        return self.model.run(items, lengths, *self._starts(sessions))

    def _catch_up(self, sessions: np.ndarray) -> None:
        """Replay, one session of every lagging user at a time, all that precedes `sessions`."""
        log = self.log
        users, numbers = log.session_users[sessions], log.session_numbers[sessions]
        lagging = numbers > self._known[users]
        while lagging.any():
            users, numbers = users[lagging], numbers[lagging]
            distinct = np.unique(users)
            due = log.user_offsets[distinct] + self._known[distinct]
            for part in chunks(log.session_lengths[due], self._chunk):
                rows = self.model.tensor(due[part])
                ends = self.model.tensor(offsets(log.session_lengths[due[part]])[1:] - 1)
                self._user_states[rows + 1] = self.model.network.end_session(
                    self._run(due[part])[ends], self._user_states[rows]
                )
            self._known[distinct] += 1
            lagging = numbers > self._known[users]
