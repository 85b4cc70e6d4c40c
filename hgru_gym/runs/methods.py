"""The names under which a run stores its models, and the methods that it scores."""

from typing import NamedTuple

ENVIRONMENT = "environment"  # fitted on the `environment` sessions; agents train against it
FINAL = "hgru4rec"  # fitted on all training sessions
FLAT = "gru4rec"  # the final model, with no user level
FLAT_CHOOSER = "gru4rec-environment"  # its `environment` model, which chooses its epochs
SECOND_USER = "second-user"  # a model of the withdrawn simulator, which a stored run may hold
MODELS = (ENVIRONMENT, FINAL, FLAT)
AGENT = "agent"  # the agent that is served
_LAST = "-last"


class Method(NamedTuple):
    """A model or a baseline, alone or under a policy. As a string, it is its key in the results.

    The policy is a control, or an agent's best checkpoint, or with `last` its final one.
    """

    base: str
    policy: str = ""
    last: bool = False

    @classmethod
    def parse(cls, name: str) -> "Method":
        """Return the method that a key such as `hgru4rec+agent` names."""
        base, _, policy = name.partition("+")
        return cls(base, policy.removesuffix(_LAST), policy.endswith(_LAST))

    def __str__(self) -> str:
        return f"{self.base}+{self.policy}{_LAST * self.last}" if self.policy else self.base
