import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import optuna
import pytest

from hgru_gym import InputError
from hgru_gym.models.settings import ModelSettings
from hgru_gym.runs.settings import differences, parse_settings
from lightning_modules.modules.model import HGRU4RECModule
from lightning_modules.pipeline import run_pipeline
from lightning_modules.presets import PRESETS, RunSettings
from lightning_modules.tuning.storage import join_study
from tests.support import QUIET, TINY, tiny_log


@dataclass(frozen=True)
class Inner:
    sizes: tuple[int, ...] = (1,)
    live: bool = field(default=True, metadata={"if_absent": False})


@dataclass(frozen=True)
class Outer:
    inner: Inner = Inner()
    extra: Inner | None = None
    threads: int = field(default=1, metadata={"speed_only": True})


@dataclass(frozen=True)
class LaterModel(ModelSettings):
    added: int = 3
    changed: int = field(default=1, metadata={"if_absent": 0})


@pytest.mark.parametrize("settings", [*PRESETS.values(), Outer(extra=Inner((2, 3)))])
def test_settings_come_back_from_json_as_they_were(settings):
    assert parse_settings(type(settings), json.loads(json.dumps(asdict(settings)))) == settings


def test_an_absent_field_has_the_value_that_older_work_had():
    assert parse_settings(Outer, {}) == Outer(Inner(live=False))
    assert list(differences({"threads": 8}, Outer())) == ["inner.live=False, not True"]
    with pytest.raises(InputError, match=r"hold later.*upgrade"):
        parse_settings(Outer, {"inner": {"later": 1}})


def test_a_run_goes_on_when_a_field_is_added(run_copy):
    config = run_copy.read_json("config.json")
    del config["agent"]["env"]["carry"], config["model"]["bpr_penalty"], config["data"]["quoted"]
    (run_copy.path / "config.json").write_text(json.dumps(config))
    manifest = {**run_copy.manifest, "data": config["data"]}
    (run_copy.path / "run.json").write_text(json.dumps(manifest))
    before = run_copy.read_json("results.json")["test"]
    assert run_pipeline(tiny_log(), run_copy.path, TINY, fitter=QUIET)["test"] == before


def test_a_checkpoint_of_format_1_goes_on_when_a_field_is_added(tiny_run):
    free = {"epochs": None, "cuda_graphs": None}
    stage = {
        "log": tiny_run.manifest["log"],
        "settings": {**asdict(TINY.model), "seed": 0, "sessions": "environment", **free},
        "progress": [[], 0.5, 2],
        "ranks": [],
    }
    later = LaterModel(**asdict(TINY.model))
    module = HGRU4RECModule(str(tiny_run.path), replace(later, changed=0, epochs=9))
    module.on_load_checkpoint({"stage": stage})
    assert module.best_epoch == 2
    with pytest.raises(InputError, match="changed=0, not 1"):
        HGRU4RECModule(str(tiny_run.path), later).on_load_checkpoint({"stage": stage})


def test_a_study_of_format_1_goes_on_when_a_field_is_added():
    storage = optuna.storages.InMemoryStorage()
    study = optuna.create_study(storage=storage, study_name="old", direction="maximize")
    study.set_user_attr("basis", {"log": "a", "model.epochs": 15, "ranges.tau.choices": [1, 2]})
    model = LaterModel(epochs=15, layer_share=1.0, warm_start=False)
    basis = {"log": "a", "model": replace(model, changed=0), "ranges": {"tau": {"choices": (1, 2)}}}
    assert join_study(storage, "old", basis).study_name == "old"
    for change, cause in [({"model": model}, "changed=0"), ({"ranges": {}}, "ranges.tau")]:
        with pytest.raises(InputError, match=cause):
            join_study(storage, "old", basis | change)


def test_the_memory_preset_has_the_first_releases_default_model():
    stored = json.loads((Path(__file__).parents[1] / "stored/format_1/config.json").read_text())
    sized = {
        name: stored["model"][name]
        for name in ("hidden_size", "negatives", "lanes", "epochs", "patience")
    }
    assert not list(differences(stored["model"], replace(PRESETS["memory"].model, **sized)))


def test_cuda_graphs_change_only_the_speed():
    graphed = RunSettings(agent=replace(RunSettings().agent, cuda_graphs=True))
    assert not list(differences(asdict(RunSettings()), graphed))
