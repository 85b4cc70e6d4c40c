"""The parts of a simulator that no action changes, from a run."""

from dataclasses import dataclass

import numpy as np

from hgru_gym.data.log import Log
from hgru_gym.envs.simulator.ends import Ends, fit_ends
from hgru_gym.envs.simulator.shortlist import Lister
from hgru_gym.envs.simulator.user import Habits, User, fit_repeats
from hgru_gym.errors import require
from hgru_gym.model.trace import Trace
from hgru_gym.runs import Run

MOST_STARTS = 20_000


@dataclass(frozen=True)
class World:
    log: Log
    sessions: np.ndarray  # the real sessions that episodes start as
    lister: Lister
    user: User

    @classmethod
    def of(
        cls, environment: Trace, user: Trace, habits: Habits, sessions: np.ndarray, signals: bool
    ) -> "World":
        """Of more `sessions` than `MOST_STARTS`, it takes evenly spaced ones."""
        sessions = environment.log.with_targets(sessions)
        require(len(sessions) > 0, "No session of this split has two events: bring a larger log.")
        count = min(len(sessions), MOST_STARTS)
        sessions = sessions[np.arange(count) * len(sessions) // count]
        lister = Lister(environment, sessions, signals)
        return cls(environment.log, sessions, lister, User(user, sessions, habits))


def habits_of(run: Run, model: str, trace: Trace, store: bool = False) -> Habits:
    """For the user whose choices are `model`'s: as the run holds them, or else fitted now."""
    name, source, tensor = f"users/{model}", run.digest(f"models/{model}"), trace.model.tensor
    if run.has(name) and run.facts(name)["model"] == source:
        arrays, facts = run.load(name)
        return Habits(Ends(*(tensor(arrays[field]) for field in Ends._fields)), facts["repeats"])
    (ends, losses), repeats = fit_ends(trace), fit_repeats(trace)
    if store:
        run.save(name, ends._asdict(), {"model": source, "repeats": repeats, "log_loss": losses})
    return Habits(ends, repeats)
