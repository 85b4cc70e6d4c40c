"""The thesis's agents on the models of finished runs, one for each seed: those of `hgru study`.

Each last checkpoint is also scored with episodes of one session. The gap between the two is what
its actions do to the user's later sessions.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from hgru_gym.agents.stored import StoredAgent
from hgru_gym.envs.rollouts import actor_policy, rollout
from hgru_gym.envs.tensor_env import replays
from hgru_gym.evaluation.results import gain_text
from hgru_gym.evaluation.statistics import HEADLINE, means, paired
from hgru_gym.evaluation.targets import Targets
from hgru_gym.models.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.methods import ENVIRONMENT
from lightning_modules.fitter import Fitter
from lightning_modules.pipeline import Stages
from lightning_modules.presets import RunSettings, thesis_agent
from lightning_modules.study import thesis_agents
from lightning_modules.tracking import Tracker


def played(trace: Trace, agent: StoredAgent) -> np.ndarray:
    """Test ranks [3, targets] of the served policy, the last one, and that within sessions."""
    sessions, env = trace.log.sessions("test"), agent.settings.env
    last, neutral, *_ = rollout(replays(trace, sessions, env), actor_policy(agent.last))
    alone = replays(trace, sessions, replace(env, episode="session"))
    served = neutral
    if agent.best is not None:
        served = rollout(replays(trace, sessions, env), actor_policy(agent)).policy
    return np.stack([served, last, rollout(alone, actor_policy(agent.last)).policy])


def figures(ranks: np.ndarray) -> str:
    return " / ".join(f"{means(ranks)[name]:.4f}" for name in HEADLINE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="They gain the agents.")
    parser.add_argument("--no-ablations", action="store_true")
    options = parser.parse_args()
    runs = [Run(path) for path in options.runs]
    traces = [Trace(run.load_model(ENVIRONMENT, "cpu"), run.log) for run in runs]
    sessions = runs[0].log.sessions("test")
    users = Targets.of(runs[0].log, sessions).users
    base = np.stack([trace.ranks(sessions) for trace in traces])
    print(ENVIRONMENT, figures(base))
    for name, settings in thesis_agents(thesis_agent("noise"), not options.no_ablations).items():
        for run in runs:
            seeded = RunSettings(run.metadata(f"models/{ENVIRONMENT}")["seed"])
            Stages(run, seeded, Fitter(progress=False), Tracker()).agent(name, settings)
        agents = [StoredAgent.load(run, name, "cpu") for run in runs]
        served, last, alone = np.stack(list(map(played, traces, agents)), 1)
        gains = (
            paired(*pair, users)["mrr@5"] for pair in ((served, base), (last, base), (last, alone))
        )
        print(
            f"{name}: neutral in {sum(agent.best is None for agent in agents)} of {len(runs)};",
            f"served {figures(served)}, last {figures(last)};",
            "MRR@5 gain of the served {}, of the last {}, from later sessions {}".format(
                *map(gain_text, gains)
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
