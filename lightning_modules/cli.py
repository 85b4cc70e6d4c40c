"""The `hgru` command. It imports a subcommand only when that is called, to start quickly."""

import argparse
import importlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Name: its module in `commands`, and what it does.
COMMANDS = {
    "run": ("run", "Do the main job: prepare a log, train the models and the agent, evaluate."),
    "update": ("update", "Go on from a run: take in new events, and fit on all that it holds."),
    "study": ("run", "Repeat the thesis's study: every strategy and ablation, over seeds."),
    "prepare": ("prepare", "Read, filter and split a log, and print the counts."),
    "fit": ("lightning_cli", "Train the model or the agent with the Lightning CLI."),
    "validate": ("lightning_cli", "Score the model or the agent on `valid`."),
    "test": ("lightning_cli", "Score the model or the agent on `test`."),
    "evaluate": ("evaluate", "Score a run's models and agents again, and rewrite its results."),
    "compare": ("compare", "Print a table of runs' methods, as Markdown, CSV or LaTeX."),
    "tune": ("tune", "Search the model's or the agent's settings with Optuna, on `valid`."),
    "dashboard": ("dashboard", "Publish the dashboard to a Weights & Biases project."),
    "recommend": ("recommend", "Print the best next items for a session."),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="hgru",
        description="Reinforcement learning on session-aware recommenders.",
        epilog="Every command takes --allow-import PATH, to open a run of your own backbone.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1] or ["--help"]).command

    from hgru_gym._support.imports import allow_imports
    from hgru_gym.errors import InputError

    again = "repeat the command" + " without --overwrite" * ("--overwrite" in arguments)
    terminations: list[int] = []
    try:
        with _sigterm_as_ctrl_c(terminations):
            shared, rest = _shared_flags().parse_known_args(arguments[1:])
            allow_imports(*shared.allow_import)
            module = importlib.import_module(f"lightning_modules.commands.{COMMANDS[command][0]}")
            module.main(command, rest)
    except (InputError, argparse.ArgumentError) as error:
        return _fail(command, str(error))
    except BrokenPipeError:
        return 1
    except OSError as error:
        return _fail(command, f"{error}. Earlier files are whole: fix that, and {again}.")
    except KeyboardInterrupt as error:
        cause = "terminated" if terminations else "interrupted"
        _fail(command, f"{cause}. To go on, {again}{error}.")
        return 128 + (signal.SIGTERM if terminations else signal.SIGINT)
    return 0


def _shared_flags() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--allow-import", action="append", default=[])
    return parser


@contextmanager
def _sigterm_as_ctrl_c(terminations: list[int]) -> Iterator[None]:
    """Every library cleans up after Ctrl-C, so SIGTERM takes the same way out."""

    def stop(number: int, _: object) -> None:
        terminations.append(number)
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _fail(command: str, message: str) -> int:
    print(f"hgru {command}: {' '.join(message.split())}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
