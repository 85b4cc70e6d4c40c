"""`hgru study`."""

from collections.abc import Sequence

from jsonargparse import ArgumentParser

from hgru_gym.agent.settings import AgentSettings
from lightning_modules.commands.parsing import parse_run
from lightning_modules.commands.run import add_pipeline_flags, pipeline_arguments, print_results
from lightning_modules.presets import thesis_agent


def _add_flags(parser: ArgumentParser) -> None:
    add_pipeline_flags(parser)
    parser.add_argument("--seeds", type=int, default=5, help="How many seeds, from --seed on.")
    parser.add_argument("--no-ablations", action="store_true", help="Leave out Table 5's agents.")
    parser.add_argument("--thesis", type=AgentSettings, default=thesis_agent("noise"))


def main(command: str, arguments: Sequence[str]) -> None:
    options, settings = parse_run(command, arguments, _add_flags)

    from lightning_modules.study import run_study

    results = run_study(
        options.log,
        options.out,
        settings,
        seeds=options.seeds,
        thesis=options.thesis,
        ablations=not options.no_ablations,
        **pipeline_arguments(options),
    )
    print_results(results, options, f", the mean of {options.seeds} seeds")
