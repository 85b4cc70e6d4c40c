"""`hgru simulate`."""

import sys
from collections.abc import Sequence
from dataclasses import fields

from hgru_gym._support.devices import resolve_device
from hgru_gym._support.files import require_unused, write_json
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from hgru_gym.runs.claim import locked
from hgru_gym.simulation.experiment import RESULTS, ExperimentSettings, simulate, simulation_table
from lightning_modules.cli.parsing import add_fitter_flags, add_show_ids_flag, new_parser


def main(command: str, arguments: Sequence[str]) -> None:
    """Compare the controls in the simulator, and add the results to the run and its report."""
    parser = new_parser(command)
    parser.add_argument("run", help="The run folder. It gets simulation.json.")
    add_fitter_flags(parser)
    add_show_ids_flag(parser)
    parser.add_class_arguments(ExperimentSettings)
    options = parser.parse_args(list(arguments))
    given = {field.name: options[field.name] for field in fields(ExperimentSettings)}
    settings, run = ExperimentSettings(**given), Run(options.run)
    run.require_held_out()
    run.require_finished()

    def say(line: str) -> None:
        if not options.quiet:
            print(line, file=sys.stderr)

    with locked(run.path):
        require_unused(run.path / RESULTS)
        results = simulate(run, settings, resolve_device(options.accelerator), say)
        write_json(run.path / RESULTS, results)
        if (run.path / "results.json").exists():
            write_outputs(run, options.show_ids)
    print(*simulation_table(results), sep="\n")
