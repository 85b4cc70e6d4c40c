"""A user's backbone, from its import path to service."""

import json
import shutil
import sys
from dataclasses import replace

import gymnasium as gym
import pytest
import torch
import yaml

import hgru_gym
from hgru_gym import InputError
from hgru_gym._support.imports import VARIABLE
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.weights import transfer_weights
from lightning_modules.cli import main
from lightning_modules.modules.model import HGRU4RECModule
from tests.backbones import SMALL, Decay, Lstm
from tests.recommender.test_recommender import assert_gives_stored_ranks
from tests.support import BOOST, QUIET, TINY, tiny_log

PATH = "tests.backbones.Transformer"
QUICK = {"negatives": 32, "epochs": 3}
TRANSFORMER = {"backbone": {"class_path": PATH, "init_args": SMALL}, **QUICK}
WORDS = "may have seen the valid and test sessions"


def train(out, model, like=BOOST, log=None):
    options = {"data": like.data, "agent": like.agent, "accelerator": "cpu", "quiet": True}
    return hgru_gym.train(tiny_log() if log is None else log, out, model=model, **options)


@pytest.fixture(scope="module")
def own_run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, "")
        return train(tmp_path_factory.mktemp("own"), TRANSFORMER)


def test_a_transformer_learns_and_is_played_served_and_updated(own_run, tmp_path):
    hgru_gym.allow_imports(PATH)
    results, page = own_run.read_json("results.json"), (own_run.path / "report.html").read_text()
    recall = {name: subsets["all"]["recall@20"] for name, subsets in results["test"].items()}
    assert recall["hgru4rec+agent"] > recall["hgru4rec"] > recall["popularity"]
    assert results["backbone"] == {"class_path": PATH, "pretrained": False}
    assert PATH in page and WORDS not in page
    env = gym.make("HGRU4REC-v0", run=own_run.path, carry=False)
    assert env.reset(seed=0)[0] in env.observation_space and env.action_space.shape == (16,)
    updated = own_run.update(out=tmp_path, accelerator="cpu", quiet=True)
    old, new = (run.load_model("hgru4rec", "cpu") for run in (own_run, updated))
    tables = [model.network.output_embeddings[: old.n_items].flatten() for model in (old, new)]
    assert 0.8 < torch.cosine_similarity(*tables, dim=0) < 0.9999
    assert len(updated.recommender("cpu").recommend(None, updated.log.item_ids[:2])) == 5


@pytest.mark.parametrize("kind", [Lstm, Decay])
def test_service_gives_the_stored_ranks(kind, tmp_path):
    run = train(tmp_path, {"backbone": kind, **QUICK}, TINY)
    history = run.metadata("models/environment")["history"]
    assert history[-1]["train/loss"] < history[0]["train/loss"]
    assert_gives_stored_ranks(run, "hgru4rec+agent")


def test_a_run_imports_nothing_until_it_is_allowed(own_run, tmp_path, monkeypatch, capsys):
    run = str(own_run.path)
    monkeypatch.delitem(sys.modules, "tests.backbones")
    hgru_gym.allow_imports("tests.backbones.Lstm")
    assert len(own_run.results())
    for call in (
        own_run.recommender,
        lambda: gym.make("HGRU4REC-v0", run=run),
        lambda: gym.make_vec("HGRU4REC-Boost-v0", 2, run=run),
        lambda: own_run.update(out=tmp_path),
    ):
        with pytest.raises(InputError, match=f"--allow-import {PATH}"):
            call()
    test = ["test", "--data.run", run, f"--trainer.default_root_dir={tmp_path}", "--model"]
    for command in (["recommend", run], [*test, "HGRU4RECModule"], [*test, "DDPGModule"]):
        assert main(command) == 1
        assert f"--allow-import {PATH}" in capsys.readouterr().err
    assert "tests.backbones" not in sys.modules
    assert main(["recommend", "--allow-import", PATH, run]) == 0


def test_methods_come_and_go_whole_or_not_at_all(own_run, tmp_path, monkeypatch):
    run = hgru_gym.Run(shutil.copytree(own_run.path, tmp_path / "run"))

    def add():
        hgru_gym.evaluate_ranker(lambda queries, k: [[]] * len(queries), run, "mine")

    for change, is_there in ((add, True), (lambda: run.remove_method("mine"), False)):
        ranks = run.names("ranks")
        monkeypatch.setenv(VARIABLE, "")
        with pytest.raises(InputError, match=f"--allow-import {PATH}"):
            change()
        assert run.names("ranks") == ranks
        hgru_gym.allow_imports(PATH)
        change()
        assert ("mine" in run.results()["method"]) == is_there


def test_episodes_across_sessions_are_refused_before_any_training(tmp_path):
    agent = replace(BOOST.agent, env=replace(BOOST.agent.env, episode="user"))
    with pytest.raises(InputError, match="no state to carry on"):
        train(tmp_path / "run", TRANSFORMER, replace(BOOST, agent=agent))
    assert not (tmp_path / "run").exists()


def test_a_config_and_flags_name_a_module_in_the_working_folder(run_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_models.py").write_text("from tests.backbones import Transformer as Mine")
    settings = {"epochs": 1, "backbone": {"class_path": "my_models.Mine", "init_args": SMALL}}
    model = {"class_path": "HGRU4RECModule", "init_args": {"name": "mine", "settings": settings}}
    (tmp_path / "fit.yaml").write_text(yaml.dump({"model": model}))
    flags = ["--model.settings.backbone.init_args.heads=4", "--trainer.accelerator=cpu"]
    assert main(["fit", "--config=fit.yaml", f"--data.run={run_copy.path}", *flags]) == 0
    stored = run_copy.metadata("models/mine")["settings"]["backbone"]
    assert stored == {"class_path": "my_models.Mine", "init_args": {**SMALL, "heads": 4}}


class Peeking(Lstm):
    def forward(self, items, opens):
        return super().forward(items.roll(-1, 1), opens)


class PeekingLater(Lstm):
    def __init__(self, n_items):
        super().__init__(n_items)
        self.gate = torch.nn.Parameter(torch.zeros(()))

    def forward(self, items, opens):
        return super().forward(items, opens) + self.gate * self.inputs(items.roll(-1, 1) + 1)


class Unstored(Lstm):
    def __init__(self, n_items):
        super().__init__(n_items)
        self.shift = torch.randn(12)

    def forward(self, items, opens):
        return super().forward(items, opens) + self.shift


class Loading(Lstm):
    def __init__(self, n_items):
        super().__init__(n_items)
        self.outputs.weight.data = torch.arange(n_items * 12.0).view(-1, 12).sin()


def module_of(run, monkeypatch, kind, **settings):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    backbone = f"mine.{kind.__name__}"
    return HGRU4RECModule(str(run.path), ModelSettings(backbone=backbone, **settings), name="mine")


@pytest.mark.parametrize(
    ("kind", "message", "epochs"),
    [(Peeking, "the future", 0), (Unstored, "state_dict", 0), (PeekingLater, "the future", 3)],
)
def test_an_unsound_backbone_is_never_stored(run_copy, monkeypatch, kind, message, epochs):
    module = module_of(run_copy, monkeypatch, kind, **QUICK)
    with pytest.raises(InputError, match=message):
        QUIET.fit(module)
    assert len(module.history) == epochs and not run_copy.has("models/mine")


def test_weights_that_a_constructor_loads_count_as_brought(run_copy, monkeypatch):
    with pytest.warns(UserWarning, match="ignores hidden_size"):
        QUIET.fit(module_of(run_copy, monkeypatch, Loading, epochs=1, hidden_size=8))
    assert run_copy.backbone()["pretrained"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "no_such_module.Model"}, "cannot be imported"),
        ({"backbone": "torch.nn.Linear"}, "is no backbone"),
        ({"backbone": "Model"}, "no import path"),
        ({"backbone": {"init_args": SMALL}}, "lacks its class"),
        ({"backbone": {"class_path": PATH, "init_args": {"depth": 2}}}, "depth"),
        ({"backbone": {"class_path": PATH, "init_args": {"heads": {2}}}}, "plain values"),
        ({"weights": __file__}, "holds no weights"),
        ({"fine_tune": True}, "give it as weights"),
    ],
)
def test_a_mistake_is_named_and_does_not_tie_the_folder_to_it(tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, model)
    with pytest.raises(InputError, match="takes no init_args"):
        train(tmp_path, {"backbone": {"class_path": "hgru_gym.HGRU4REC", "layers": 2}})


def test_brought_weights_follow_their_ids_and_the_report_does_not_vouch_for_them(
    tiny_run, tmp_path
):
    # Its own vocabulary: in another order, with a stranger, and without the log's rarest item.
    log, file = tiny_run.log, tmp_path / "mine.safetensors"
    ids = ["stranger", *log.item_ids[-2::-1]]
    hgru_gym.save_backbone(mine := Lstm(len(ids)).eval(), ids, file)
    with pytest.warns(UserWarning, match="lacks 1 of the log's items"):
        run = train(tmp_path / "run", {"backbone": Lstm, "weights": file}, TINY)
    file.unlink()
    session = next(s for s in log.user_offsets if log.session_items(s).max() < log.n_items - 1)
    items = torch.tensor([[ids.index(log.item_ids[i]) for i in log.session_items(session)[:5]]])
    expected = mine.outputs(mine(items, None))[0, -1].detach()
    answer = run.recommender("cpu").recommend_batch(
        [hgru_gym.recommender.Query(None, [ids[i] for i in items[0]])], len(ids), agent=False
    )
    expected = dict(
        zip([log.item_ids[-1], *ids[1:]], [expected.mean(), *expected[1:]], strict=True)
    )
    assert dict(answer[0]) == pytest.approx({x: float(y) for x, y in expected.items()}, abs=1e-5)
    with pytest.warns(UserWarning, match=WORDS):
        hgru_gym.compare(run)
    assert WORDS in (run.path / "report.html").read_text()
    assert json.loads((run.path / "results.json").read_text())["backbone"]["pretrained"]
    assert run.update(out=tmp_path / "next", quiet=True).digest("models/hgru4rec") == run.digest(
        "models/hgru4rec"
    )


def test_brought_weights_can_be_trained_on_but_not_under_foreign_ids(run_copy, tmp_path):
    log, file = run_copy.log, str(tmp_path / "ours.safetensors")
    network = run_copy.load_model("environment", "cpu").network
    settings = replace(TINY.model, weights=file, fine_tune=True, epochs=1)
    hgru_gym.save_backbone(network, range(log.n_items), file)
    with pytest.raises(InputError, match="ids that the log has"):
        QUIET.fit(HGRU4RECModule(str(run_copy.path), settings, name="tuned"))
    hgru_gym.save_backbone(network, log.item_ids, file)
    QUIET.fit(HGRU4RECModule(str(run_copy.path), settings, name="tuned"))
    fresh, tuned = (run_copy.metadata(f"models/{name}") for name in ("environment", "tuned"))
    assert tuned["history"][0]["train/loss"] < fresh["history"][1]["train/loss"]
    assert tuned["pretrained"] and tuned["digest"] != fresh["digest"]


def test_a_table_with_its_padding_last_is_not_renumbered_wrongly():
    class PaddedLast(Lstm):
        def forward(self, items, opens):
            return super().forward(items - 1, opens)

    old, new = (PaddedLast.build(9, ModelSettings(), seed) for seed in (0, 1))
    with pytest.raises(InputError, match="after any extra rows"):
        transfer_weights(old, new, torch.arange(9).flip(0).numpy())
