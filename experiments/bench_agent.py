"""Our DDPG beside Stable-Baselines3's: the same critic, batch and updates per step."""

from dataclasses import replace

import gymnasium as gym
from stable_baselines3 import DDPG
from timing import seconds, show

from hgru_gym.runs import Run
from lightning_modules.agent_module import DDPGModule
from lightning_modules.presets import thesis_agent
from lightning_modules.training import Fitter

STEPS, BATCH, WIDTH = 1000, 100, 256


def bench_agent(run: Run, fitter: Fitter, flops: float) -> None:
    device = fitter.device
    base = thesis_agent("noise")
    settings = replace(
        base, env=replace(base.env, min_sessions=60), epochs=1, steps=STEPS, rows=100, updates=100
    )
    # At this width the thesis's actor has as many weights as the peer's 256-256 MLP.
    settings = replace(settings, actor_width=336)
    for graphs in (False, True) if device.type == "cuda" else (False,):
        module = DDPGModule(str(run.path), replace(settings, cuda_graphs=graphs), store=False)
        ours = STEPS / seconds(lambda m=module: fitter.fit(m), 1, False)
        env = gym.make("hgru_gym:HGRU4REC-v0", run=str(run.path), min_sessions=60)
        peer = DDPG(
            "MlpPolicy",
            env,
            batch_size=BATCH,
            buffer_size=STEPS,
            learning_starts=1,
            policy_kwargs={"net_arch": [WIDTH, WIDTH]},
            device=device,
        )
        theirs = STEPS / seconds(lambda p=peer: p.learn(STEPS), 1, False)
        label = ", CUDA graphs" * graphs
        show(f"DDPG end to end{label}", ours, "steps/s", stable_baselines3=theirs)
        module.to(device)
        actor, critic = (
            sum(w.numel() for w in net.parameters()) for net in (peer.actor, peer.critic)
        )
        show(
            f"DDPG updates{label}",
            100 / seconds(lambda m=module: m.learner.learn(100)),
            "updates/s",
            stable_baselines3=100 / seconds(lambda p=peer: p.train(100, BATCH)),
            products_alone=flops / (2 * BATCH * (4 * actor + 6 * critic)),
        )
