"""`hgru update`."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from hgru_gym.data.settings import DataSettings
from hgru_gym.runs import Run
from lightning_modules.cli.parsing import add_fitter_flags, fitter_of, new_parser


def _parser(command: str, data: DataSettings) -> ArgumentParser:
    parser = new_parser(command)
    parser.add_argument("run", help="The run folder to start from. It is only read.")
    parser.add_argument(
        "log",
        nargs="?",
        help="New events: an event store's path or URL, a log like the run's, which may overlap "
        "it, or a recommender's saved file. The --data flags default to the run's.",
    )
    parser.add_argument("--out", required=True, help="The folder to write.")
    parser.add_argument("--items", help="A catalogue, whose rows add to the run's or replace them.")
    add_fitter_flags(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a run in --out.")
    parser.add_argument("--data", type=DataSettings, default=data)
    return parser


def main(command: str, arguments: Sequence[str]) -> None:
    # The first pass only finds the run, whose data settings are the defaults.
    run = Run(_parser(command, DataSettings()).parse_args(arguments).run)
    parser = _parser(command, run.data_settings)
    options = parser.instantiate(parser.parse_args(arguments))

    from lightning_modules.update import run_update

    summary = run_update(
        run,
        options.log,
        options.out,
        options.data,
        items=options["items"],
        fitter=fitter_of(options),
        overwrite=options.overwrite,
    )
    print(summary)
