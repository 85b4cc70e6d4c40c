import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from hgru_gym import InputError, Recommender, save_backbone
from hgru_gym._support.files import INVENTORY, add_to_inventory, write_json
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed, free_folder, locked
from hgru_gym.runs.ownership import RUN, STUDY, TUNING, own_files
from hgru_gym.runs.prepared import Prepared
from lightning_modules.pipeline import run_pipeline
from lightning_modules.study import run_study
from lightning_modules.tuning import tune
from tests.support import QUIET, TINY, tiny_log

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1"
USERS_FILES = [
    *("models/x.safetensors", "agents/x.safetensors", "ranks/x.safetensors", "checkpoints/x.ckpt"),
    *("logs/other/version_0/metrics.csv", "logs/other/version_0/hparams.yaml", "sub/.x.partial"),
    *("logs/agent/version_0/notes.txt", ".notes.txt.12.partial"),
]


def contents(folder):
    found = (file for file in folder.rglob("*") if file.name not in (INVENTORY, ".lock"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in found if file.is_file()}


def plant(folder, names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def prepared(tiny_run):
    return Prepared.of(tiny_run.path, TINY.data)


@pytest.fixture(params=["with an inventory", "without one", "format 1"])
def folder(request, tiny_run, tmp_path):
    source = FORMAT_1 if request.param == "format 1" else tiny_run.path
    left_out = shutil.ignore_patterns(*[INVENTORY] * (request.param == "without one"))
    return shutil.copytree(source, tmp_path / "run", ignore=left_out)


def test_overwrite_deletes_all_that_the_run_wrote_and_nothing_else(folder, prepared):
    plant(folder, [*USERS_FILES, "models/.hgru4rec.safetensors.12.partial"])
    shutil.copy(folder / "agents/agent.safetensors", folder / "agents/backup.safetensors")
    assert Run(folder).names("agents") == ["agent"]
    with claimed(folder, prepared, overwrite=True) as run:
        assert run.names("models") == run.names("agents") == []
    fresh = {"run.json", "log.safetensors", "ids.json", "data.json"}
    assert set(contents(folder)) == {*USERS_FILES, "agents/backup.safetensors", *fresh}
    assert not (folder / "logs/environment").exists()


def test_a_rerun_passes_over_a_users_files(run_copy):
    plant(run_copy.path, USERS_FILES)
    run_pipeline(tiny_log(), run_copy.path, TINY, fitter=QUIET)
    assert all((run_copy.path / name).read_text() == "mine" for name in USERS_FILES)


@pytest.mark.parametrize("name", ["report.html", "config.json", "models/hgru4rec.safetensors"])
def test_a_users_file_under_a_name_of_ours_is_not_replaced(prepared, tmp_path, name):
    with claimed(tmp_path, prepared):
        plant(tmp_path, [name])
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"{name} was not written by hgru"):
        run_pipeline(tiny_log(), tmp_path, TINY, fitter=QUIET, overwrite=True)
    with pytest.raises(InputError, match="not written by hgru"):
        if name.endswith("safetensors"):
            Run(tmp_path).save("models/hgru4rec", {}, {})
        else:
            write_json(tmp_path / name, {})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("text", ['{"format": 1}', '{"format": 1, "log": "a", "data": {}}', "[1]"])
@pytest.mark.parametrize(
    ("job", "marker"),
    [(run_pipeline, RUN), (run_study, STUDY), (run_study, f"seed-0/{RUN}"), (tune, TUNING)],
)
def test_a_strangers_folder_is_not_taken_for_ours(tmp_path, job, marker, text):
    plant(tmp_path, [marker, "report.html", "log.safetensors"], text)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match="holds other files"):
        job(tiny_log(), tmp_path, TINY, fitter=QUIET)
    assert sorted(tmp_path.rglob("*")) == before


def test_studies_and_searches_of_format_1_are_known(tmp_path):
    study, search = tmp_path / "study", tmp_path / "search"
    shutil.copytree(FORMAT_1, study / "seed-0")
    plant(study, ["notes.txt"])
    with locked(free_folder(study, STUDY), STUDY):
        assert own_files(study) == {STUDY, "report.html"}
    shutil.copytree(FORMAT_1, search / "runs/0123")
    plant(search, [TUNING, "best-model.json", "notes.txt"])
    assert own_files(search) == {TUNING, "optuna.db", "best-model.json"}


@pytest.mark.parametrize("entered", [False, True], ids=["now", "by format 2's release"])
def test_overwrite_keeps_what_the_user_saved_into_the_run(run_copy, prepared, entered):
    events, weights = ["events.parquet", "ranks/day-1.parquet", "saved/day"], "models/a.safetensors"
    recommender = Recommender.load(run_copy.path)
    recommender.observe("user-1", "item-1", datetime(2030, 1, 1))
    for name in events:
        recommender.save(run_copy.path / name)
    network = run_copy.load_model("hgru4rec", "cpu").network
    save_backbone(network, range(len(network.output_bias)), run_copy.path / weights)
    if entered:
        add_to_inventory(run_copy.path, [*events, weights])
    before = contents(run_copy.path)
    with claimed(run_copy.path, prepared, overwrite=True):
        assert all(contents(run_copy.path).get(name) == before[name] for name in [*events, weights])
    recommender.observe("user-1", "item-2", datetime(2030, 1, 2))
    recommender.save(run_copy.path / events[0])


@pytest.mark.parametrize("inventory", [True, False])
def test_the_withdrawn_simulators_files_are_the_runs_own(run_copy, prepared, inventory):
    run_copy.save("models/second-user", *run_copy.load("models/environment"))
    run_copy.save("users/second-user", {"ends": np.zeros(3)}, {"repeats": 1.0})
    write_json(run_copy.path / "simulation.json", {"simulated": True, "models": {}})
    if not inventory:
        (run_copy.path / INVENTORY).unlink()
    assert len(Recommender.load(run_copy.path).recommend("user-1", ["item-1"])) == 5
    with claimed(run_copy.path, prepared, overwrite=True):
        assert set(contents(run_copy.path)) == {RUN, "log.safetensors", "ids.json", "data.json"}


def test_a_file_url_is_decoded(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run.path, tmp_path / "my runs" / "100% café")
    assert "%20" in folder.as_uri()
    assert free_folder(folder.as_uri()) == folder
    assert Run(folder.as_uri()).path == Run.at(folder.as_uri()).path == folder


def test_an_inventory_reaches_nothing_outside_its_folder(run_copy, prepared, tmp_path):
    plant(tmp_path, ["a", "b"])
    add_to_inventory(run_copy.path, ["../a", str(tmp_path / "b")])
    with claimed(run_copy.path, prepared, overwrite=True):
        assert (tmp_path / "a").exists() and (tmp_path / "b").exists()


def test_a_run_that_was_killed_is_not_served_but_one_built_by_stages_is(folder):
    for name in ("agents/agent", "models/hgru4rec"):
        Run(folder).file(name).unlink()
        with pytest.raises(InputError, match=f"unfinished.*no {name}.*repeat"):
            Recommender.load(folder)
    (folder / "config.json").unlink()
    assert len(Recommender.load(folder).recommend("user-1", ["item-1"])) == 5


@pytest.mark.parametrize("job", [run_pipeline, run_study, tune])
@pytest.mark.parametrize("url", ["memory://runs/a", Path("memory://runs/a")])
def test_a_url_is_not_taken_for_a_local_folder(job, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is a URL"):
        job(tiny_log(), url, TINY, fitter=QUIET)
    assert not list(tmp_path.iterdir())
    assert free_folder(f"file://{tmp_path}/a") == tmp_path / "a"
