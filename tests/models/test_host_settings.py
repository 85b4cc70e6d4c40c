"""The models work under the host program's torch settings, and leave them as they were."""

import ast
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import hgru_gym
from hgru_gym.models.trace import Trace
from lightning_modules.modules.model import HGRU4RECModule
from tests.backbones import SMALL, Lstm
from tests.support import QUIET, TINY


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def train(run, name, **settings):
    QUIET.fit(HGRU4RECModule(run, replace(TINY.model, epochs=1, **settings), name=name))
    return Trace(run.load_model(name, "cpu"), run.log)


@pytest.mark.parametrize("loss", ["cross-entropy", "bpr-max"])
def test_a_default_dtype_of_float64_changes_no_weight_or_rank(run_copy, loss):
    sessions = run_copy.log.sessions("test")
    expected = train(run_copy, "usual", loss=loss).ranks(sessions)
    with float64_by_default():
        assert train(run_copy, "wide", loss=loss).ranks(sessions).equal(expected)
    assert run_copy.digest("models/wide") == run_copy.digest("models/usual")


@pytest.mark.filterwarnings("ignore:.*ignores")
@pytest.mark.parametrize(
    ("name", "init_args"), [("Lstm", {}), ("Decay", {}), ("Transformer", SMALL)]
)
def test_a_custom_backbone_trains_and_loads_in_float32(run_copy, name, init_args):
    backbone = {"class_path": f"tests.backbones.{name}", "init_args": init_args}
    with float64_by_default():
        trace = train(run_copy, "custom", backbone=backbone)
        assert trace.states(run_copy.log.sessions("test")).dtype == torch.float32
    assert {weight.dtype for weight in trace.model.network.parameters()} == {torch.float32}


@pytest.mark.filterwarnings("ignore:.*ignores")
def test_weights_saved_under_a_default_of_float64_load_as_float32(run_copy, tmp_path):
    log, file = run_copy.log, str(tmp_path / "lstm.safetensors")
    with float64_by_default():
        saved = Lstm(log.n_items)
        hgru_gym.save_backbone(saved, log.item_ids, file)
        network = train(run_copy, "custom", backbone=Lstm, weights=file).model.network
    torch.testing.assert_close(network.output_embeddings, saved.output_embeddings.float())


# A pinned precision cannot be unpinned, so this needs a process of its own.
PRECISION_PROGRAM = """
import numpy as np, torch
from hgru_gym import HGRU4REC
from hgru_gym.models.settings import ModelSettings

backends, cudnn = torch.backends, torch.backends.cudnn
network = HGRU4REC(5, ModelSettings(hidden_size=4)).requires_grad_(False).to("meta")
inside = []
network.session_gru.register_forward_hook(lambda *_: inside.append(cudnn.rnn.fp32_precision))

def settings():
    # Also with another top level, which shows the levels that inherit from it.
    seen, own = [], backends.fp32_precision
    for top in ("ieee", "tf32", own):
        backends.fp32_precision = top
        seen += [x.fp32_precision for x in (cudnn, cudnn.rnn, cudnn.conv, backends.cuda.matmul)]
    return own, seen

for level in (None, backends, cudnn, cudnn.rnn):
    if level:
        level.fp32_precision = "tf32"
    before, state = settings(), torch.zeros(2, 4, device="meta")
    network.run_sessions(np.arange(4), np.array([2, 2]), state, state)
    assert settings() == before, (level, before, settings())
assert inside == ["ieee"] * 4, inside
"""


def test_a_frozen_gru_runs_without_tf32_and_pins_no_precision():
    done = subprocess.run([sys.executable, "-c", PRECISION_PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_ranking_kernels_read_nothing_from_another_file():
    # numba's disk cache is keyed on a kernel's own file, so it would keep a stale copy.
    files = Path(sys.modules["hgru_gym.models.ranking"].__file__).parent.rglob("*.py")
    kernels = 0
    for tree in (ast.parse(file.read_text()) for file in files):
        imported = {
            alias.name
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hgru_gym")
            for alias in node.names
        }
        for node in ast.walk(tree):
            if "compiled(" in str([ast.unparse(x) for x in getattr(node, "decorator_list", [])]):
                kernels += 1
                names = {
                    x.id for line in node.body for x in ast.walk(line) if isinstance(x, ast.Name)
                }
                assert not names & imported, node.name
    assert kernels
