"""What a run is made from: a log and its catalogue, or a run of format 1."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import polars as pl
import pytest

from hgru_gym import InputError
from hgru_gym.data.settings import DataSettings
from hgru_gym.report.outputs import write_outputs
from hgru_gym.runs import Run
from hgru_gym.runs.claim import claimed
from hgru_gym.runs.prepared import Prepared
from lightning_modules.cli import prepare, recommend
from lightning_modules.cli.parsing import parse_run
from lightning_modules.pipeline import run_pipeline
from tests.support import QUIET, TINY, tiny_log

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format_1"
ITEMS = pl.select(item=pl.format("item-{}", pl.int_range(120))).with_columns(
    name=pl.format("<b>Teapot\x1b {}", "item"), category=pl.lit("Kitchen"), price=2.5
)


@pytest.fixture(scope="module")
def named_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("named")
    agent = replace(TINY.agent, epochs=1, steps=800)
    settings = replace(TINY, data=DataSettings(), model=replace(TINY.model, epochs=1), agent=agent)
    run_pipeline(tiny_log(), path, settings, items=ITEMS, fitter=QUIET)
    return Run(path)


def test_only_the_stored_log_holds_names_and_categories_by_default(named_run):
    files = [file for file in named_run.path.rglob("*") if file.is_file()]
    for word in (b"Teapot", b"Kitchen"):
        assert [file.name for file in files if word in file.read_bytes()] == ["ids.json"]


def test_names_show_as_text(named_run, tmp_path, capsys):
    copy = Run(shutil.copytree(named_run.path, tmp_path / "run"))
    write_outputs(copy, show_ids=True)
    page = (copy.path / "report.html").read_text()
    assert "(&lt;b&gt;Teapot\\x1b item-" in page and "<b>Teapot" not in page

    env = gymnasium.make("HGRU4REC-Memory-v0", run=copy.path, render_mode="ansi")
    env.reset(seed=0)
    assert "(<b>Teapot\\x1b item-" in env.render()

    recommend.main("recommend", [str(copy.path), "--items", "item-1", "-k", "1"])
    item, _, name = capsys.readouterr().out.rstrip("\n").split("\t")
    assert name == f"<b>Teapot\\x1b {item}"
    (tmp_path / "batch").write_text('{"items": ["item-1"]}')
    recommend.main("recommend", [str(copy.path), "--batch", str(tmp_path / "batch"), "-k", "1"])
    assert json.loads(capsys.readouterr().out)["names"] == [f"<b>Teapot\x1b {item}"]


def test_the_command_stores_the_catalogue_and_not_its_path(tmp_path):
    tiny_log().write_csv(tmp_path / "log.csv")
    ITEMS.write_csv(tmp_path / "wares.csv")
    arguments = [str(tmp_path / "log.csv"), "--out", str(tmp_path / "run")]
    prepare.main("prepare", [*arguments, "--items", str(tmp_path / "wares.csv")])
    log = Run(tmp_path / "run").log
    assert set(log.item_categories) == {"Kitchen"} and np.all(log.event_values == 2.5)
    assert not any(b"wares" in file.read_bytes() for file in (tmp_path / "run").iterdir())
    with pytest.raises(InputError, match="other --items"):
        prepare.main("prepare", arguments)


@pytest.mark.parametrize("source", [None, FORMAT_1])
def test_a_catalogue_needs_the_log_itself(source):
    with pytest.raises(InputError, match="give the log itself"):
        Prepared.of(source, DataSettings(), ITEMS)


def test_a_run_of_format_1_goes_on_from_its_log(tmp_path):
    folder, log = shutil.copytree(FORMAT_1, tmp_path / "run"), tiny_log()
    config = ["--out", str(folder), "--config", str(folder / "config.json")]
    own = parse_run("run", config, lambda parser: None)[1].data
    for settings in (own, DataSettings(min_item_events=3, split="last-session")):
        with claimed(folder, Prepared.of(log, settings)) as run:
            assert run.manifest["format"] == 1 and run.has("agents/agent")
    for prepared, way_out in (
        (Prepared.of(log, DataSettings(min_item_events=3)), "pass --data.split last-session"),
        (Prepared.of(log, own, ITEMS), "other --items"),
    ):
        with pytest.raises(InputError, match=way_out), claimed(folder, prepared):
            pass


@pytest.mark.parametrize("settings", [DataSettings(), DataSettings(split="last-session")])
def test_a_run_of_format_1_gives_its_log_to_a_new_run(settings, tmp_path):
    with claimed(tmp_path, Prepared.of(FORMAT_1, settings)) as run:
        assert run.manifest["data"]["split"] == "last-session"
        assert np.array_equal(run.log.items, Run(FORMAT_1).log.items)
