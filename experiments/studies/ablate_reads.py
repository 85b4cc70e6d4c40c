"""What each memory read is worth on `valid`, in the given runs.

Each row blanks one read and its features, and fits the actor again. It is fitted by
backpropagation, whose result varies far less between seeds than DDPG's.
"""

import argparse

import torch

from hgru_gym.agent.controls import backprop_actor
from hgru_gym.envs.memory import FEATURES, READS
from hgru_gym.envs.replay.episodes import SessionPool
from hgru_gym.model.trace import Trace
from hgru_gym.ranking import gains
from hgru_gym.runs import Run
from lightning_modules.presets import PRESETS


def ablate(run: Run) -> dict[str, str]:
    settings, trace = PRESETS["memory"].agent, Trace(run.load_model("environment", "cpu"), run.log)
    train, valid = replays = [
        SessionPool.sample(trace, split, settings.env).replay for split in ("agent", "valid")
    ]
    cursors, results = valid.decisions(), {}
    for name in (None, *READS):
        reads = [list(READS).index(name)] if name else []
        features = [i for i, feature in enumerate(FEATURES) if feature.rpartition("_")[0] == name]
        kept = [
            (replay._tables["reads"][:, reads], replay._tables["features"][:, features])
            for replay in replays
        ]
        for replay in replays:
            replay._tables["reads"][:, reads], replay._tables["features"][:, features] = 0, 0
        actor = backprop_actor(train, settings, seed=0)
        with torch.no_grad():
            action = actor(valid.actor_inputs(cursors))
            scores = valid.model.catalogue.scores(valid.perturb(cursors, action))
            loss = torch.nn.functional.cross_entropy(scores, valid.next_items(cursors))
            mrr = gains("mrr", valid.advance(cursors, action).ranks, 5).mean()
        results[f"`{name}`" if name else "nothing"] = f"{loss:.4f} / {mrr:.4f}"
        for replay, saved in zip(replays, kept, strict=True):
            replay._tables["reads"][:, reads], replay._tables["features"][:, features] = saved
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    columns = [ablate(Run(path)) for path in parser.parse_args().runs]
    print("Left out, then cross-entropy / MRR@5 in each run")
    for row in columns[0]:
        print(f"| {row} | {' | '.join(column[row] for column in columns)} |")
