"""Follow docs/tutorials/serving.md in a shell, with a small log and a real server on loopback."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from hgru_gym.recommender.store import EventStore
from hgru_gym.runs import Run
from lightning_modules.cli import main
from tests.recommender.servers import ROOT
from tests.support import RANKER

BLOCK = re.compile(r'^```(sh|python)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)


def shell(script):
    """Return a script's output, and end whatever it has left running."""
    path = os.pathsep.join([str(Path("bin").resolve()), os.environ["PATH"]])
    environment = {"PATH": path, "PYTHONPATH": str(ROOT), "HGRU_GYM_TOKEN": "", "no_proxy": "*"}
    with Path("output").open("w") as output:
        process = subprocess.Popen(
            ["bash", "-ec", script],
            env=os.environ | environment,
            stdout=output,
            start_new_session=True,
        )
    try:
        assert process.wait(300) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return Path("output").read_text()


def test_the_tutorial_ends_with_a_server_on_an_updated_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_modules.baseline_search._PASSES", 0)
    monkeypatch.setattr("hgru_gym.report.charts._image", lambda draw: "")  # slow, and tested apart
    Path("bin").mkdir()
    for name, module in (("python", ""), ("hgru", "-m lightning_modules.cli")):
        Path("bin", name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {module} "$@"\n')
        Path("bin", name).chmod(0o755)
    Path("small.json").write_text(json.dumps(asdict(RANKER)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    page = (ROOT / "docs/tutorials/serving.md").read_text()
    page = page.replace("8000", port).replace("users=400, items=600", "users=40, items=120")
    steps = []
    for _, title, code in BLOCK.findall(page):
        if title:
            Path(title).write_text(code)
        else:
            steps.append(code)
    install, generate, train, *rest = steps
    assert install.startswith("make setup")
    assert shell(generate).startswith("user,item,time")
    # Training in this process spares it the imports.
    assert main([*shlex.split(train)[1:], "--config", "small.json", "--quiet"]) == 0
    output = shell("".join(rest))

    clicks = len(Path("today.csv").read_text().splitlines()) - 1
    assert clicks and f"of {clicks} clicks were on a recommended item" in output
    assert len(EventStore("events.sqlite", create=False).events()) == clicks + 1
    assert f'"run":"{Path("current").readlink()}","stale":false' in output
    assert len(Run("current").log.items) == len(Run("base").log.items) + clicks + 1
