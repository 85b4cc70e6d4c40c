"""The implementation of `hgru_gym.train` and `Run.update`, which needs Lightning."""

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
from hgru_gym.models.settings import ModelSettings
from hgru_gym.runs import Run
from lightning_modules.fitter import Fitter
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
    """Make a run with the `given` settings over the preset's, and print its results."""
    require(source is not None, "The log is None: give a path, or a pandas or polars frame.")
    require_choice("preset", preset, PRESETS)
    settings = overridden(PRESETS[preset], given)
    results = run_pipeline(source, out, settings, fitter=Fitter(accelerator, not quiet), **options)
    if not quiet:
        print(f"\nTest results, in {out}:\n{results_table(results)}")


def update(
    run: Run, source: Any, out: str | Path, data: Any, accelerator: str, quiet: bool, **options: Any
) -> None:
    """Update a run with the `data` settings over its own, and print a summary."""
    data = overridden(RunSettings(data=run.data_settings), {"data": data}).data
    summary = run_update(run, source, out, data, fitter=Fitter(accelerator, not quiet), **options)
    if not quiet:
        print(summary)


def overridden(base: Settings, given: Mapping[str, Any]) -> Settings:
    """Return the dataclass `base` with `given` dicts or dataclasses, checked as flags are."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(type(base))
    try:
        return type(base)(**parser.instantiate(parser.parse_object(_merged(base, given))))
    except ArgumentError as error:
        raise InputError(" ".join(str(error).split())) from None


def _merged(base: Any, given: Any, name: str = "") -> Any:
    """Return the setting `name` as plain values, with `given` over `base`."""
    if name == "model.backbone":  # which may hold the class itself
        return ModelSettings(backbone=given).backbone
    if isinstance(given, Path):
        return str(given)
    if not is_dataclass(base):
        if name == "agent.env.reward":
            return named(given)
        return given.item() if isinstance(given, np.generic) else given
    if given is None or isinstance(given, type(base)):
        return _merged(given or base, {}, name)
    require(
        isinstance(given, Mapping),
        f"{name} must be a dict or a {type(base).__name__}; it is a {type(given).__name__}.",
    )
    known = vars(base)
    for key in given.keys() - known:
        close = get_close_matches(str(key), known, 1)
        advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}."
        raise InputError(f"{name} has no setting {key!r}: {advice}")
    return {
        key: _merged(value, given.get(key, value), f"{name}.{key}".lstrip("."))
        for key, value in known.items()
    }
