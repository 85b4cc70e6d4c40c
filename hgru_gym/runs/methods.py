"""The names under which a run stores its models, and the methods that it scores."""

from typing import NamedTuple

ENVIRONMENT = "environment"  # fitted on the `environment` sessions; agents train against it
FINAL = "hgru4rec"  # fitted on all training sessions
FLAT, FLAT_CHOOSER = "gru4rec", "gru4rec-environment"  # the same pair, with no user level
SECOND_USER = "second-user"  # a model of the withdrawn simulator, which a stored run may hold
MODELS = (ENVIRONMENT, FINAL, FLAT)
AGENT = "agent"  # the one that is served
BASELINES = (
    *("popularity", "recent", "markov", "rules", "trending", "rules-live", "rules-boosted"),
    *("markov-mixture", "markov-clustered", "session-knn", "vstan", "vstan-boosted"),
    *("item-knn", "slim", "mf"),
)
_LAST = "-last"


class Method(NamedTuple):
    """A model or a baseline, alone or under a policy: an agent's best or last checkpoint, or a
    control. Its text is its key in the results."""

    base: str
    policy: str = ""
    last: bool = False

    @classmethod
    def parse(cls, name: str) -> "Method":
        base, _, policy = name.partition("+")
        return cls(base, policy.removesuffix(_LAST), policy.endswith(_LAST))

    def __str__(self) -> str:
        return f"{self.base}+{self.policy}{_LAST * self.last}" if self.policy else self.base
