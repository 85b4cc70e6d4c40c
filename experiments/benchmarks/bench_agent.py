"""Our DDPG beside Stable-Baselines3's: networks of one size, one batch size, one update a step."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
from stable_baselines3 import DDPG
from timing import StepTimer, seconds, show

from hgru_gym.agents.learners import DDPGLearner
from hgru_gym.envs.settings import default_settings
from hgru_gym.runs import Run
from lightning_modules.fitter import Fitter
from lightning_modules.modules.agent import DDPGModule
from lightning_modules.presets import thesis_agent

ROWS, ROUNDS, BATCH, WIDTH = 100, 8, 100, 256
# Env: its strategy, what the actors see, and our actor's width. The boost actor is the peer's own
# MLP, and at 336 the thesis's gated actor has as many weights as that.
CASES = {"HGRU4REC-v0": ("noise", "all", 336), "HGRU4REC-Boost-v0": ("boost", "features", WIDTH)}


def bench_agent(run: Run, fitter: Fitter, flops: float, graphs: bool | None) -> None:
    for env_id, (strategy, observation, width) in CASES.items():
        settings = replace(
            thesis_agent("noise"),
            env=replace(default_settings(strategy), min_sessions=60),
            epochs=1,
            rows=ROWS,
            updates=ROWS,
            actor_width=width,
            cuda_graphs=graphs,
        )
        module, timer = DDPGModule(str(run.path), settings, store=False), StepTimer(5, ROUNDS)
        fitter.fit(module, callbacks=[timer])
        options = {"run": str(run.path), "min_sessions": 60, "observation": observation}
        peer = DDPG(
            "MlpPolicy",
            gym.make(f"hgru_gym:{env_id}", **options),
            batch_size=BATCH,
            buffer_size=settings.buffer_size,
            learning_starts=1,
            policy_kwargs={"net_arch": [WIDTH, WIDTH]},
            device=fitter.device,
        )
        theirs = ROWS / seconds(lambda p=peer: p.learn(ROWS, reset_num_timesteps=False), ROUNDS)
        show(f"DDPG on {env_id}", timer.rate * ROWS, "steps/s", stable_baselines3=theirs)
        bench_updates(module, peer, fitter, flops)


def bench_updates(module: DDPGModule, peer: DDPG, fitter: Fitter, flops: float) -> None:
    # Lightning has moved the weights to the host, so the learner is made again.
    module.to(fitter.device)
    learner = DDPGLearner(
        module.networks,
        module.networks.make_optimizers(),
        module.learner.pool,
        seed=0,
    )
    for _ in range(5):
        learner.run_round()
    # In turns, so that the machine's drift touches both alike.
    turns = [
        (seconds(lambda: learner.learn(25), 1), seconds(lambda: peer.train(25, BATCH), 1))
        for _ in range(7)
    ]
    ours, theirs = 25 / np.median(turns, axis=0)
    actor, critic = (sum(w.numel() for w in net.parameters()) for net in (peer.actor, peer.critic))
    floor = flops / (2 * BATCH * (4 * actor + 6 * critic))
    show("  its updates alone", ours, "updates/s", stable_baselines3=theirs, products_alone=floor)
