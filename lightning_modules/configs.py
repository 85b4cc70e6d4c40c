"""Config files that an earlier version saved, brought up to date as they are given."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from hgru_gym.agent.settings import AgentSettings
from hgru_gym.model.settings import ModelSettings
from hgru_gym.runs.ownership import own_files
from hgru_gym.runs.settings import parse_settings
from lightning_modules.presets import RunSettings

Config = dict[str, Any]
_SETTINGS = {"HGRU4RECModule": ModelSettings, "DDPGModule": AgentSettings}
_MOVED = ("lightning_modules.model_module", "lightning_modules.agent_module")


def upgraded(
    arguments: Sequence[str], upgrade: Callable[[Config, Path], Config | None]
) -> list[str]:
    """`arguments`, with each config file that `upgrade` rewrites replaced by its new text."""
    words = [
        part
        for word in arguments
        for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    for index in (at + 1 for at, word in enumerate(words[:-1]) if word in ("--config", "-c")):
        path = Path(words[index]).expanduser()
        try:
            # A pipe can be read only once, and the parser has yet to.
            config = get_loader("yaml")(path.read_text()) if path.is_file() else None
        except (OSError, ValueError, yaml.YAMLError):
            continue  # the parser names the cause
        if isinstance(config, dict) and (new := upgrade(config, path)):
            words[index] = json.dumps(new, default=str)
    return words


def run_config(config: Config, path: Path) -> Config | None:
    """A run's or a search's own config, with the values that later settings had then."""
    ours = path.name in own_files(path.parent) and "seed" in config
    return asdict(parse_settings(RunSettings, config)) if ours else None


def fit_config(config: Config, path: Path) -> Config | None:
    """Likewise for what `hgru fit` saved, whose modules may have moved since."""
    model = config.get("model")
    if not isinstance(model, dict):
        return None
    module, _, name = str(model.get("class_path")).rpartition(".")
    if name not in _SETTINGS or not (module in _MOVED or path.with_name("hparams.yaml").exists()):
        return None
    options = model.get("init_args", {})
    if module in _MOVED and "seed" in options:
        # That version ignored it: the weights and the checkpoint are of the module's own seed.
        config = {**config, "seed_everything": False}
    settings = asdict(parse_settings(_SETTINGS[name], options.get("settings", {})))
    return {**config, "model": {"class_path": name, "init_args": {**options, "settings": settings}}}
