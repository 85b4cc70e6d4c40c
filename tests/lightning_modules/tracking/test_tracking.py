"""W&B runs offline here, and the tests read what it would have sent."""

import csv
import json
import os
import re
import struct
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
from wandb_workspaces.workspaces import Workspace

from hgru_gym._support.files import write_json
from hgru_gym.data.ledger import Ledger
from hgru_gym.errors import InputError
from hgru_gym.runs import Run
from lightning_modules.cli import main
from lightning_modules.modules.metrics import CHOICE_METRIC
from lightning_modules.tracking import dashboard, wandb_tracker
from tests.support import TINY, tiny_log, write_tiny_inputs

ROOT = Path(__file__).parents[3]
AGENT = replace(TINY.agent, epochs=2, steps=1600, updates=2, critic_warmup=2)
QUICK = replace(TINY, model=replace(TINY.model, epochs=2), agent=AGENT)


def records(file):
    """A .wandb file is a LevelDB log: a header, then chunks in blocks of 32 KiB."""
    content, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := -at % 32768) in range(1, 7):
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        parts += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(parts)
            parts = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@dataclass
class Sent:
    folder: Path
    records: list

    def all(self, kind):
        return [getattr(one, kind) for one in self.records if one.HasField(kind)]

    @property
    def run(self):
        return self.all("run")[0]

    @property
    def rows(self):
        return [values_of(row.item) for row in self.all("history")]

    @property
    def config(self):
        updates = [self.run.config, *self.all("config")]
        return values_of(item for one in updates for item in one.update)

    def table(self, key):
        (row,) = self.rows
        table = json.loads((self.folder / "files" / row[f"{key}.path"]).read_text())
        return [dict(zip(table["columns"], cells, strict=True)) for cells in table["data"]]


def sent_runs(folder):
    wandb.finish()
    wandb.teardown()
    runs = [Sent(file.parent, list(records(file))) for file in folder.glob("wandb/off*/*.wandb")]
    return {one.run.display_name: one for one in runs}


def go_offline(patch, folder):
    patch.setenv("WANDB_MODE", "offline")
    patch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR", "ARTIFACT_DIR"):
        patch.setenv(f"WANDB_{name}", str(folder))
    for name in ("PROJECT", "ENTITY", "RUN_GROUP"):
        patch.delenv(f"WANDB_{name}", raising=False)
    patch.chdir(folder)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path)
    yield
    wandb.teardown()


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracked")
    with pytest.MonkeyPatch.context() as patch:
        go_offline(patch, folder)
        inputs = write_tiny_inputs(folder, QUICK)
        assert main(["run", *inputs, "--out", str(folder / "my shop"), "--wandb-run-folder"]) == 0
        return Run(folder / "my shop"), sent_runs(folder)


def test_each_stage_is_a_run_of_one_group_with_its_config_and_curves(tracked):
    run, sent = tracked
    stages = {"environment": "models", "hgru4rec": "models", "agent": "agents"}
    assert set(sent) == {f"my shop/{name}" for name in (*stages, "results")}
    assert len({one.run.run_group for one in sent.values()} - {""}) == 1
    assert {one.run.project for one in sent.values()} == {"hgru-gym"}
    for name, folder in stages.items():
        metadata, one = run.metadata(f"{folder}/{name}"), sent[f"my shop/{name}"]
        assert one.config["settings"] == metadata["settings"]
        with (run.path / "logs" / name / "version_0" / "metrics.csv").open() as file:
            written = list(csv.DictReader(file))
        for stored, row, line in zip(metadata["history"], one.rows, written, strict=True):
            assert stored.items() <= row.items()
            assert {key: float(line[key]) for key in stored} == stored
    axes = {metric.glob_name: metric.step_metric for metric in sent["my shop/agent"].all("metric")}
    assert axes["valid/*"] == axes["train/*"] == "env_steps"


def test_tables_hold_the_results_and_the_artifact_is_a_whole_run(tracked, tmp_path):
    run, sent = tracked[0], tracked[1]["my shop/results"]
    results = run.read_json("results.json")
    table = {row["method"]: row for row in sent.table("results")}
    assert {method: row["mrr@5"] for method, row in table.items()} == {
        method: subsets["all"]["mrr@5"] for method, subsets in results["test"].items()
    }
    lead = results["paired"]["hgru4rec+agent"]["hgru4rec"]["all"]["recall@5"]
    assert table["hgru4rec+agent"]["recall@5 low"] == lead["low"]
    subsets = {row["subset"]: row for row in sent.table("subsets") if row["method"] == "recent"}
    assert {name: row["targets"] for name, row in subsets.items()} == {
        name: figures["targets"] for name, figures in results["test"]["recent"].items()
    }
    for kind, slices in results["slices"].items():
        rows = [r for r in sent.table(f"slices/{kind}/mrr@5_table") if r["method"] == "hgru4rec"]
        assert [(row["label"], row["mrr@5"]) for row in rows] == [
            (one["label"], one["methods"]["hgru4rec"]["mrr@5"]) for one in slices
        ]

    (artifact,) = (one for one in sent.all("artifact") if one.type == "hgru-run")
    for entry in artifact.manifest.contents:
        (tmp_path / entry.path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / entry.path).write_bytes(Path(entry.local_path).read_bytes())
    copy = Run(tmp_path)
    assert copy.log.item_ids == run.log.item_ids and copy.read_json("results.json") == results
    assert copy.load("agents/agent") and copy.load("models/hgru4rec")


@pytest.mark.usefixtures("offline")
def test_the_run_folder_goes_with_its_simulation_and_without_a_users_files(run_copy):
    write_json(run_copy.path / "simulation.json", {})
    run_copy.file("models/mine").write_text("secret")
    artifact = wandb_tracker.WandbTracker("copy", run_folder=True)._artifact(run_copy.path, "run")
    assert {"simulation.json", "models/hgru4rec.safetensors"} <= set(artifact.manifest.entries)
    assert "models/mine.safetensors" not in artifact.manifest.entries


def files_with(text, folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.name for file in files if text.encode() in file.read_bytes()}


@pytest.mark.usefixtures("offline")
def test_no_id_reaches_wandb_or_the_report_unless_asked(tmp_path, monkeypatch):
    mark, sent, home, out = "zq7x", tmp_path / "sent", tmp_path / "home", tmp_path / "run"
    for folder in (sent, home):
        folder.mkdir()
    for name in ("DATA_DIR", "CACHE_DIR", "ARTIFACT_DIR"):
        monkeypatch.delenv(f"WANDB_{name}")
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("WANDB_DIR", str(sent))
    log, path = tiny_log(), tmp_path / f"{mark}.csv"
    users, items = (pl.format(mark + "{}", name).alias(name) for name in log.columns[:2])
    log.with_columns(users, items).write_csv(path)
    command = ["run", str(path), *write_tiny_inputs(tmp_path, QUICK)[1:], "--out", str(out)]
    command += ["--data.missing_values", f"[{mark}-guest]"]
    monkeypatch.setattr(sys, "argv", ["hgru", *command])
    describe = Ledger.step

    def step(ledger, label, *counts, **more):
        ledger.notice(f"User {mark}1 is odd.")
        describe(ledger, f"{label} {mark}", *counts, **more)

    monkeypatch.setattr(Ledger, "step", step)
    assert main([*command, "--wandb"]) == 0
    results = sent_runs(sent)["run/results"]
    assert all(one.startswith(mark) for one in Run(out).log.user_ids + Run(out).log.item_ids)
    assert "data.json" in files_with(mark, out) and "report.html" not in files_with(mark, out)
    assert "The mean action of" in (out / "report.html").read_text()
    (artifact,) = (one for one in results.all("artifact") if one.type == "hgru-run")
    names = {Path(entry.path).name for entry in artifact.manifest.contents}
    assert names == {"results.json", "report.html", "metrics.csv"}
    assert results.config["data"]["min_item_events"] == 3
    summary = values_of(item for one in results.all("summary") for item in one.update)
    assert summary["verdict_text"] == Run(out).read_json("results.json")["verdict_text"]

    assert main([*command, "--wandb", "--show-ids"]) == 0
    wandb.teardown()
    assert "report.html" in files_with(f"User {mark}", out)
    assert files_with(mark, sent) == set()
    assert main([*command, "--wandb-run-folder"]) == 0
    wandb.teardown()
    assert files_with(mark, sent)
    assert not list(home.rglob("wandb")) and "WANDB_DATA_DIR" not in os.environ
    assert main(["evaluate", str(out), "--device", "cpu", "--show-ids"]) == 0
    assert "report.html" in files_with(mark, out)


@pytest.mark.usefixtures("offline")
def test_an_error_in_a_stage_prints_no_traceback_and_fails_the_run(tiny_run, tmp_path, capfd):
    module = SimpleNamespace(folder="models", name="environment", run=tiny_run)
    with pytest.raises(InputError), wandb_tracker.WandbTracker("run").stage(module):
        raise InputError("One line.")
    (sent,) = sent_runs(tmp_path).values()
    assert sent.all("exit")[0].exit_code == 1
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.usefixtures("offline")
def test_a_notebooks_active_run_counts_as_a_login_and_stays_open(tiny_run, monkeypatch):
    monkeypatch.setattr(wandb_tracker, "is_online", lambda: True)
    module = SimpleNamespace(folder="models", name="environment", run=tiny_run)
    with wandb.init() as own:
        with wandb_tracker.WandbTracker("run").stage(module):
            pass
        assert wandb.run is own


def test_every_key_of_the_dashboard_is_logged(tracked):
    sent, workspace = tracked[1], dashboard.build("team", "project")
    rows = [row for one in sent.values() for row in one.rows]
    assert set(dashboard.SLICES) == set(tracked[0].read_json("results.json")["slices"])
    assert workspace._to_model().spec.model_dump_json()
    for panel in (panel for section in workspace.sections for panel in section.panels):
        match type(panel).__name__:
            case "LinePlot":
                assert any({panel.x, *panel.y} <= set(row) for row in rows), panel
            case "BarPlot":
                assert any(set(panel.metrics) <= set(row) for row in rows), panel
            case "CustomChart":
                table = sent["my shop/results"].table(panel.query["summaryTable"]["tableKey"])
                assert set(panel.chart_fields.values()) <= set(table[0])
            case _:
                assert sent["my shop/results"].table(panel.table_name)


def test_the_docs_list_every_curve(tracked):
    documented = set(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "tracking.md").read_text()))
    stages = [one for name, one in tracked[1].items() if not name.endswith("results")]
    logged = {key for one in stages for row in one.rows for key in row if not key.startswith("_")}
    assert logged <= documented


@pytest.mark.usefixtures("offline")
def test_a_study_adds_its_own_results_to_the_group(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "shop")
    monkeypatch.setattr("lightning_modules.study.thesis_agents", lambda *_: {})
    inputs = write_tiny_inputs(tmp_path, QUICK)
    assert main(["study", *inputs, "--out", "study", "--seeds", "1", "--wandb"]) == 0
    sent = sent_runs(tmp_path)
    assert {"seed-0/gru4rec", "seed-0/agent", "seed-0/results", "study/results"} <= set(sent)
    assert len({one.run.run_group for one in sent.values()}) == 1
    assert {one.run.project for one in sent.values()} == {"shop"}
    (artifact,) = (one for one in sent["study/results"].all("artifact") if one.type == "hgru-study")
    assert "study.json" in {entry.path for entry in artifact.manifest.contents}


@pytest.mark.usefixtures("offline")
def test_the_sweeps_command_runs_logs_its_metric_and_stores_no_weights(
    run_copy, tmp_path, monkeypatch
):
    sweep = yaml.safe_load((ROOT / "experiments" / "sweep.yaml").read_text())
    monkeypatch.setenv("HGRU_GYM_RUN", str(run_copy.path))
    drawn = {key: one.get("max") or one["values"][0] for key, one in sweep["parameters"].items()}
    flags = create_sweep_command_args({"args": {k: {"value": v} for k, v in drawn.items()}})["args"]
    command = create_sweep_command(sweep["command"])
    assert [*command[:2], command[-1]] == ["${env}", "${program}", "${args}"]
    short = [
        "--model.settings.steps=4096",
        "--model.settings.epochs=2",
        "--trainer.accelerator=cpu",
    ]
    before = run_copy.digest("agents/agent")
    assert main([*command[2:-1], *flags, *short]) == 0
    (sent,) = sent_runs(tmp_path).values()
    for key, value in drawn.items():
        assert sent.config["settings"][key.removeprefix("model.settings.")] == value
    assert sent.rows[-1][sweep["metric"]["name"]] == max(row[CHOICE_METRIC] for row in sent.rows)
    assert sent.rows[-1]["env_steps"] == 4096
    assert run_copy.digest("agents/agent") == before and not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.usefixtures("offline")
def test_no_login_gets_one_line_before_any_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wandb_tracker, "is_online", lambda: True)
    monkeypatch.setattr(wandb, "login", lambda prompt: prompt)
    assert main(["run", "--out", "run", "--wandb"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "wandb login" in line and "WANDB_MODE=offline" in line
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("offline")
def test_the_dashboard_command(monkeypatch, capsys):
    monkeypatch.setattr(
        Workspace, "save", lambda view: SimpleNamespace(url=f"{view.entity}/{view.project}")
    )
    assert main(["dashboard"]) == 1
    assert "offline" in capsys.readouterr().err
    monkeypatch.setattr(dashboard, "is_online", lambda: True)
    monkeypatch.setattr(wandb, "login", lambda prompt: True)
    assert main(["dashboard", "--entity", "team"]) == 0
    assert capsys.readouterr().out == "team/hgru-gym\n"
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    assert main(["dashboard"]) == 1
    assert "hgru-gym[dashboard]" in capsys.readouterr().err


def test_without_the_flag_wandb_is_not_imported_and_no_socket_connects(tmp_path):
    script = """
import sys
from lightning_modules.cli import main
assert "torch" not in sys.modules
def watch(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(watch)
assert main(sys.argv[1:]) == 0
assert not {"wandb", "optuna"} & set(sys.modules)
"""
    arguments = ["run", *write_tiny_inputs(tmp_path, QUICK), "--out", str(tmp_path / "run")]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(list(tmp_path.glob("run/logs/*/*/metrics.csv"))) == 3
