"""`hgru simulate`."""

from collections.abc import Sequence
from dataclasses import fields

from hgru_gym.runs import Run
from hgru_gym.simulation.settings import SimulationSettings
from lightning_modules.commands.parsing import (
    add_fitter_flags,
    add_show_ids_flag,
    fitter_of,
    new_parser,
)


def main(command: str, arguments: Sequence[str]) -> None:
    parser = new_parser(command)
    parser.add_argument("run", help="The run folder. It gets simulation.json.")
    add_fitter_flags(parser)
    add_show_ids_flag(parser)
    parser.add_class_arguments(SimulationSettings)
    options = parser.parse_args(list(arguments))
    settings = SimulationSettings(
        **{one.name: options[one.name] for one in fields(SimulationSettings)}
    )
    run = Run(options.run)

    from hgru_gym.simulation.trial import trial_table
    from lightning_modules.simulate import run_simulation

    fitter = fitter_of(options)
    print(trial_table(run_simulation(run, settings, fitter=fitter, show_ids=options.show_ids)))
