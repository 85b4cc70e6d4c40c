"""`hgru evaluate`: score a run again, and rewrite its results."""

import sys
from collections.abc import Sequence
from functools import partial

from hgru_gym.runs import Run
from hgru_gym.runs.claim import locked
from lightning_modules.cli.parsing import add_show_ids_flag, new_parser


def main(command: str, arguments: Sequence[str]) -> None:
    """Parse the arguments, score the run and print its results."""
    parser = new_parser(command)
    parser.add_argument("run", help="The run folder.")
    parser.add_argument("--device", default="auto", help="A torch device.")
    add_show_ids_flag(parser)
    options = parser.parse_args(arguments)
    run = Run(options.run)
    run.require_held_out()
    run.require("models/environment")

    from hgru_gym._support.devices import resolve_device
    from hgru_gym.evaluation.results import results_table
    from hgru_gym.evaluation.scoring import Scorer
    from hgru_gym.recommender.states import store_states
    from hgru_gym.report.outputs import write_outputs
    from lightning_modules.baseline_search import CHEAP, score_baselines

    with locked(run.path):
        scorer = Scorer(run, resolve_device(options.device), partial(print, file=sys.stderr))
        scorer.networks(afresh=True)
        score_baselines(scorer, CHEAP, seed=0)
        store_states(run, scorer.device)
        print(results_table(write_outputs(run, options.show_ids)))
