"""What the three families of reads share."""

from torch import Tensor
from torch.nn.functional import embedding, normalize

from hgru_gym.envs.memory.timeline import Spans, Timeline
from hgru_gym.model.frozen import FrozenModel

MASKED = -1e4
SHARPNESS = 15  # of the softmax over the cosines of states


class Reading:
    """One batch, and the reads [B, T, H] and features [B, T] that each family adds to it.

    Masks are added to logits as a large negative number. So a feature with nothing to read is
    zero, or hugely negative until it is clipped to its lower bound.
    """

    log_total: Tensor  # [B, T, 1] what turns a score into a log-probability

    def __init__(self, model: FrozenModel, timeline: Timeline, spans: Spans) -> None:
        self.model, self.timeline, self.spans = model, timeline, spans
        self.reads: dict[str, Tensor] = {}
        self.features: dict[str, Tensor] = {}
        self.states = embedding(spans.events, timeline.states)
        self._units = normalize(self.states, dim=2)
        self.started = spans.positions > 0
        self.last = timeline.items[spans.events]
        self.previous = timeline.items[spans.events - self.started.long()]

    def project(self, items: Tensor, weights: dict[str, Tensor]) -> None:
        """Add a read for each of `weights` [B, T, N], over `items` [B, N]."""
        directions = self.rows(self.model.directions, items)
        self.reads |= {name: weight @ directions for name, weight in weights.items()}

    def rows(self, table: Tensor, items: Tensor) -> Tensor:
        """The rows of one of the model's tables, with zeros for items that it does not know."""
        rows = embedding(items.clamp(max=len(table) - 1), table)
        return rows.masked_fill_((items >= len(table))[..., None], 0)

    def cosines(self, events: Tensor) -> Tensor:
        """[B, T, N] between each current state and the states after `events` [B, N]."""
        states = embedding(events.clamp(min=0), self.timeline.states)
        return (self._units @ states.mT).div_(states.norm(dim=2).clamp_(min=1e-12)[:, None])

    def unseen(self, items: Tensor) -> Tensor:
        """[B, T, N] 1 where `items` [B, 1 or T, N] are not yet in the session, else 0."""
        first = self.timeline.first_position(self.spans.keys[:, None, None] + items)
        return (first.float() - self.spans.positions[..., None].float()).clamp_(0, 1)


def mask(allowed: Tensor) -> Tensor:
    return ~allowed * MASKED
