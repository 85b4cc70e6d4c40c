"""The `hgru` command. It imports a subcommand only when that is called, to start quickly."""

import argparse
import importlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack

# Each command's module, and its description.
COMMANDS = {
    "run": ("run", "Do the main job: prepare a log, train the models and the agent, evaluate."),
    "update": ("update", "Add new events to a run, and fit its model on all of them."),
    "study": ("run", "Repeat the thesis's study: every strategy and ablation, over seeds."),
    "simulate": ("simulate", "Compare policies against a simulated user."),
    "prepare": ("prepare", "Read, filter and split a log, and print the counts."),
    "fit": ("lightning_cli", "Train the model or the agent with the Lightning CLI."),
    "validate": ("lightning_cli", "Score the model or the agent on `valid`."),
    "test": ("lightning_cli", "Score the model or the agent on `test`."),
    "evaluate": ("evaluate", "Score a run's models and agents again, and rewrite its results."),
    "compare": ("compare", "Print a table of runs' methods, as Markdown, CSV or LaTeX."),
    "tune": ("tune", "Search the model's or the agent's settings with Optuna, on `valid`."),
    "dashboard": ("dashboard", "Publish the dashboard to a Weights & Biases project."),
    "recommend": ("recommend", "Print the best next items for a session."),
    "serve": ("serve", "Take events and answer requests over HTTP, with or without an A/B test."),
    "abtest": ("abtest", "Print which arm of an A/B test is ahead, from the event store."),
}


def plain_parser(command: str) -> argparse.ArgumentParser:
    """Return a subcommand's empty parser. jsonargparse's would read the id 007 or null as YAML."""
    return argparse.ArgumentParser(f"hgru {command}", description=COMMANDS[command][1])


class _Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. Every library cleans up after Ctrl-C, so SIGTERM takes the same path."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return its exit status. Bad input prints one line."""
    if argv is None:
        # A thread that spins while it waits ruins a run on a busy machine. OpenMP reads this as
        # torch is imported. A program that passes `argv` keeps its own environment.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        argv = sys.argv[1:]
    parser = argparse.ArgumentParser(
        prog="hgru",
        description="Reinforcement learning on session-aware recommenders.",
        epilog="Every command takes --allow-import PATH, to open a run of your own backbone.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1] or ["--help"]).command

    from hgru_gym.errors import InputError

    again = "repeat the command" + " without --overwrite" * ("--overwrite" in argv)
    status = 1
    try:
        _run(command, argv[1:])
        return 0
    except (InputError, argparse.ArgumentError) as error:
        message = str(error)
    except BrokenPipeError:
        return 1
    except OSError as error:
        message = f"{error}. Earlier files are whole: fix that, and {again}."
    except _Terminated as error:
        message = f"terminated. To resume, {again}{error}."
        status = 128 + signal.SIGTERM
    except KeyboardInterrupt as error:
        message = f"interrupted. To resume, {again}{error}."
        status = 128 + signal.SIGINT
    print(f"hgru {command}:", *message.split(), file=sys.stderr)
    return status


def _run(command: str, arguments: Sequence[str]) -> None:
    from hgru_gym._support.imports import allow_imports

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--allow-import", action="append", default=[])
    shared, arguments = parser.parse_known_args(arguments)
    allow_imports(*shared.allow_import)
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, _raise_terminated)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        if "torch" in sys.modules:  # a host program may have changed its defaults
            from hgru_gym._support.devices import torch_defaults

            stack.enter_context(torch_defaults())
        module = importlib.import_module(f"lightning_modules.cli.{COMMANDS[command][0]}")
        module.main(command, arguments)


def _raise_terminated(*_: object) -> None:
    raise _Terminated
