"""Train the `memory` agent with TD3's switches changed, and print its best epoch on `valid`."""

import argparse
from dataclasses import replace

from lightning_modules.fitting.fitter import Fitter
from lightning_modules.presets import PRESETS
from lightning_modules.stages.agent_module import DDPGModule

DEFAULT = PRESETS["memory"].agent
# Twin critics and target noise act on the bootstrap, which needs an action to have later effects.
CARRIED = replace(DEFAULT, env=replace(DEFAULT.env, carry=True), gamma=0.5)
VARIANTS = {
    "default": DEFAULT,
    "no policy delay": replace(DEFAULT, policy_delay=1),
    "carry, gamma 0.5": CARRIED,
    "and twin critics, target noise 0.2": replace(CARRIED, twin_critics=True, target_noise=0.2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    for run in parser.parse_args().runs:
        print(run)
        for name, settings in VARIANTS.items():
            module = DDPGModule(run, settings, store=False)
            Fitter(progress=False).fit(module)
            best = module.history[module.best_epoch]
            figures = f"{best['valid/recall@5']:.4f} / {best['valid/mrr@5']:.4f}"
            print(f"  {name:<36}{figures}", flush=True)


if __name__ == "__main__":
    main()
