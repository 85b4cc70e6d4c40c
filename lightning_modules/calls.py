"""What the library's functions do, as `commands` has what the `hgru` command does."""

from argparse import ArgumentError
from collections.abc import Mapping
from dataclasses import is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jsonargparse import ArgumentParser

from hgru_gym.envs.rewards import named
from hgru_gym.errors import InputError, require, require_choice
from hgru_gym.evaluation.results import results_table
from hgru_gym.model.settings import ModelSettings
from hgru_gym.runs import Run
from lightning_modules.fitting.fitter import Fitter
from lightning_modules.pipeline import run_pipeline
from lightning_modules.presets import PRESETS, RunSettings
from lightning_modules.update import run_update

Settings = TypeVar("Settings")


def train(
    source: Any,
    out: str | Path,
    preset: str,
    given: Mapping[str, Any],
    accelerator: str,
    quiet: bool,
    **options: Any,
) -> None:
    require(source is not None, "The log is None: give a path, or a pandas or polars frame.")
    require_choice("preset", preset, PRESETS)
    settings = overlaid(PRESETS[preset], given)
    results = run_pipeline(source, out, settings, fitter=Fitter(accelerator, not quiet), **options)
    if not quiet:
        print(f"\nTest results, in {out}:\n{results_table(results)}")


def update(
    run: Run, source: Any, out: str | Path, data: Any, accelerator: str, quiet: bool, **options: Any
) -> None:
    data = overlaid(RunSettings(data=run.data_settings), {"data": data}).data
    summary = run_update(run, source, out, data, fitter=Fitter(accelerator, not quiet), **options)
    if not quiet:
        print(summary)


def overlaid(base: Settings, given: Mapping[str, Any]) -> Settings:
    """The dataclass `base` under nested dicts or dataclasses, which are checked as flags are."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(type(base))
    try:
        return type(base)(**parser.instantiate(parser.parse_object(_merged(base, given))))
    except ArgumentError as error:
        raise InputError(" ".join(str(error).split())) from None


def _merged(base: Any, given: Any, name: str = "") -> Any:
    if name == "model.backbone":  # which may hold the class itself
        return ModelSettings(backbone=given).backbone
    if isinstance(given, Path):
        return str(given)
    if not is_dataclass(base):
        if name == "agent.env.reward":
            return named(given)
        return given.item() if isinstance(given, np.generic) else given
    if given is None or isinstance(given, type(base)):
        base, given = given or base, {}
    require(
        isinstance(given, Mapping),
        f"{name} must be a dict or a {type(base).__name__}; it is a {type(given).__name__}.",
    )
    known = vars(base)
    for key in (key for key in given if key not in known):
        close = get_close_matches(str(key), known, 1)
        way_out = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}."
        raise InputError(f"{name} has no setting {key!r}: {way_out}")
    return {
        key: _merged(value, given.get(key, value), f"{name}.{key}".lstrip("."))
        for key, value in known.items()
    }
