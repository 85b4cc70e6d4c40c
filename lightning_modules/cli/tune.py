"""`hgru tune`."""

import os
from collections.abc import Sequence

from jsonargparse import ArgumentParser

from lightning_modules.cli.parsing import fitter_of, parse_run, require_extra

_STORAGE_VARIABLE = "HGRU_GYM_STORAGE"


def _add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--target", choices=["model", "agent"], default="model", help="Whose settings to search."
    )
    parser.add_argument(
        "--ranges",
        choices=["default", "thesis"],
        help="The ranges to search. Null takes the thesis's under a thesis preset.",
    )
    parser.add_argument("--fixed", nargs="+", default=[], help="Settings to keep as given.")
    parser.add_argument("--trials", type=int, default=20, help="Trials of all workers together.")
    parser.add_argument(
        "--storage",
        help=f"An Optuna database URL. By default {_STORAGE_VARIABLE}, or else a file in --out.",
    )
    parser.add_argument("--study", help="The study's name in the storage. Null is the target.")


def main(command: str, arguments: Sequence[str]) -> None:
    options, settings = parse_run(command, arguments, _add_flags)
    require_extra("optuna", "tune")

    from lightning_modules.tuning import tune

    result = tune(
        options.log,
        options.out,
        settings,
        items=options["items"],
        target=options.target,
        ranges=options.ranges or ("thesis" if options.preset.startswith("thesis") else "default"),
        fixed=options.fixed,
        trials=options.trials,
        storage=options.storage or os.environ.get(_STORAGE_VARIABLE),
        name=options.study,
        fitter=fitter_of(options),
    )
    print(result.describe())
