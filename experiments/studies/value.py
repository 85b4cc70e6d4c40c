"""What agents earn of `value` on Online Retail, by the reward that they were trained for."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from hgru_gym.agents.settings import AgentSettings
from hgru_gym.data.settings import DataSettings
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.rewards import compare_rewards
from hgru_gym.evaluation.statistics import means
from hgru_gym.evaluation.stored import seed_ranks
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs import Run
from lightning_modules.pipeline import run_pipeline
from lightning_modules.presets import RunSettings

DATA = DataSettings(format="online-retail", value_column="UnitPrice")
VALUE, HIT = (AgentSettings(EnvSettings(reward=name)) for name in ("value", "hit"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="Online Retail, with its original columns.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    folders = [options.out / f"seed-{seed}" for seed in range(options.seeds)]
    for seed, folder in enumerate(folders):
        settings = replace(RunSettings(seed), data=DATA, agent=VALUE)
        run_pipeline(options.log, folder, settings, extra_agents={"hit": HIT})
    runs = [Run(folder) for folder in folders]
    log, ranks = runs[0].log, seed_ranks(runs)
    sessions = log.sessions("test")
    assert log.event_values is not None
    values, users = log.event_values[log.targets(sessions)], Targets.of(log, sessions).users
    methods = ("hgru4rec+agent", "hgru4rec+hit", "hgru4rec")
    earned = np.stack([(ranks[name] <= VALUE.env.reward_cutoff) * values for name in methods], 1)
    for column, name in enumerate(methods):
        print(name, "value by seed", earned[:, column].mean(1), means(ranks[name]))
    print("Trained for value, against hits:", compare_rewards("value", earned[:, :2], users))


if __name__ == "__main__":
    main()
