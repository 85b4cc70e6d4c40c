"""Run the examples in the README, the docs and the docstrings, on a tiny log.

A page runs from top to bottom in one folder, which starts with the runs `runs/shop` and
`runs/demo`, the log `clicks.csv`, the catalogue `products.csv` and the store `events.sqlite`.

- Python blocks share one namespace.
- In `sh` blocks, the lines that call `hgru`, `ln`, `cp` or `mkdir` run, and others are skipped.
- A block with `title="NAME"` is first written to that file.
- A command that matches `NEEDS_MORE` is only parsed. So is one in the text, or in a block that
  follows `<!-- not run: REASON -->`, whose Python is only compiled.
"""

import argparse
import gzip
import inspect
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import jsonargparse
import polars as pl
import pytest
import wandb
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import hgru_gym
from lightning_modules.cli import COMMANDS, main
from lightning_modules.presets import PRESETS
from tests.support import RANKER, tiny_log

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
FENCE = re.compile(
    r'(<!-- not run: [^\n]+ -->\s*)?^ *```(\w*)(?: title="(.+?)")?\n(.*?)^ *```', re.M | re.S
)
READY_RUNS = ("runs/shop", "runs/demo")
PLACEHOLDERS = {"LOG": "clicks.csv", "ITEMS": "products.csv"}
# These need a socket, a service, a GPU, more processes or a real log.
NEEDS_MORE = re.compile(
    r"hgru (serve|dashboard|abtest)\b|://|\bcuda\b|--trainer\.(devices|num_nodes)"
    r"|--format (?!markdown|csv|latex)|online_retail"
)
# Flags that shrink what no preset sets, by a word of the command. The last of a flag wins.
SHRINK = {
    "study": "--seeds 1 --model.epochs 1 --thesis.epochs 1 --thesis.steps 250 --thesis.updates 1"
    " --thesis.buffer_passes 1 --thesis.actor_width 8 --thesis.critic_width 8",
    "--seeds": "--seeds 1",
    "tune": "--trials 1",
    "simulate": "--steps 768 --episodes 16 --other_impatiences []",
    "HGRU4RECModule": "--model.settings.epochs 1 --model.settings.hidden_size 16",
    "DDPGModule": "--model.settings.epochs 1 --model.settings.steps 256 --model.settings.rows 256",
}

pytestmark = pytest.mark.filterwarnings("ignore:.*(run does not know|not in the run)")


class Block(NamedTuple):
    not_run: str
    language: str
    title: str
    code: str

    @property
    def runs(self):
        return self.language in ("python", "sh") and not self.not_run


def blocks(text):
    return [Block(*head, textwrap.dedent(code)) for *head, code in FENCE.findall(text)]


def shell_lines(block):
    is_shell = block.language in ("sh", "")
    return block.code.replace("\\\n", " ").splitlines() if is_shell else []


def hgru_arguments(line):
    """The arguments of the `hgru` command in a line of shell, or None if there is none."""
    if found := re.search(r"^[^#]*?(?<![^ /])hgru (.*?)(?: 2?>|[|&;]|$)", line):
        return [PLACEHOLDERS.get(word, word) for word in shlex.split(found[1], comments=True)]
    return None


def commands(text):
    """Those in code blocks, and those in the text that are whole enough to name an --out."""
    inline = re.findall(r"`(hgru [^`]*--out [^`]*)`", FENCE.sub("", text))
    lines = [line for block in blocks(text) for line in shell_lines(block)]
    return list(filter(None, map(hgru_arguments, lines + inline)))


def shrunk(preset):
    model = replace(preset.model, hidden_size=16, epochs=1, lanes=64, piece_length=16)
    agent = replace(preset.agent, epochs=1, steps=512, rows=256, batch_size=128)
    data = RANKER.data if preset.data.split == RANKER.data.split else preset.data
    return replace(preset, data=data, model=model, agent=agent)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("HGRU_GYM_RUN", "HGRU_GYM_STORAGE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")


@pytest.fixture(scope="module")
def event_store(ranker_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "events.sqlite"
    with closing(hgru_gym.Recommender.load(ranker_run.path, "cpu", store=path)) as recommender:
        for item in ("item-1", "item-2"):
            recommender.observe("user-1", item)
    return path


@pytest.fixture
def follow(folder, tmp_path, ranker_run, event_store, monkeypatch):
    """A function that does what the code blocks of a text tell their reader to do."""
    for name in READY_RUNS:
        shutil.copytree(ranker_run.path, name)
    log = tiny_log()
    clicks = log.with_columns(event=pl.lit("view"), price=1.0).write_csv().encode()
    Path("clicks.csv").write_bytes(clicks)
    Path("clicks.csv.gz").write_bytes(gzip.compress(clicks))
    Path("products.csv").write_text("item,name,price\nitem-1,Teapot,12.5\n")
    Path("new_clicks.csv").write_bytes(clicks)
    Path("queries.jsonl").write_text('{"user": "user-1", "items": ["item-1"]}\n')
    shutil.copy(event_store, "events.sqlite")
    monkeypatch.setattr("hgru_gym.data.demo.demo_log", lambda **_: log)
    monkeypatch.setattr("lightning_modules.baseline_search._PASSES", 0)
    monkeypatch.setattr("hgru_gym.report.charts._image", lambda draw: "")  # slow, and tested apart
    for name, preset in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, shrunk(preset))
    for kind in (OffPolicyAlgorithm, OnPolicyAlgorithm):
        monkeypatch.setattr(
            kind, "learn", lambda self, *_, learn=kind.learn, **__: learn(self, 500)
        )
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    monkeypatch.syspath_prepend(tmp_path)

    def follow(text, name):
        for block in blocks(text):
            if block.title:
                Path(block.title).write_text(block.code)
            if block.language == "python":
                code = compile(block.code, name, "exec")
                if block.runs:
                    exec(code, vars(script))
            elif block.runs:
                for line in shell_lines(block):
                    run_line(line)

    yield follow
    wandb.finish()
    wandb.teardown()


def run_line(line):
    if line.startswith(("ln ", "cp ", "mkdir ")):
        subprocess.run(shlex.split(line, comments=True), check=True)
    elif (words := hgru_arguments(line)) and not NEEDS_MORE.search(line):
        out = words[words.index("--out") + 1] if "--out" in words else None
        if out in READY_RUNS and words.count(out) == 1:  # the page makes this run itself
            shutil.rmtree(out)
        elif words[0] == "update":  # a page may show several ways to make one update
            shutil.rmtree(out, ignore_errors=True)
        smaller = " ".join(flags for word, flags in SHRINK.items() if word in words)
        assert main(words + smaller.split()) == 0, line


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if blocks(text)])
def test_a_page_runs_from_top_to_bottom(page, follow):
    follow(PAGES[page], page)


REFERENCE = {
    path: "members: false" not in options
    for text in PAGES.values()
    for path, options in re.findall(r"^::: (\S+)\n((?: .*\n)*)", text, re.M)
}


def docstrings():
    """The docstrings that the API reference shows, by the path of what they describe."""
    for path, shows_members in REFERENCE.items():
        target = pkgutil.resolve_name(path)
        yield path, inspect.cleandoc(target.__doc__)
        for name, member in vars(target).items() if shows_members else ():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod)
            if is_method and member.__doc__ and not name.startswith("_"):
                yield f"{path}.{name}", inspect.cleandoc(member.__doc__)


DOCSTRINGS = dict(docstrings())


def test_the_reference_lists_every_exported_name():
    assert {f"hgru_gym.{name}" for name in hgru_gym.__all__} <= REFERENCE.keys()


@pytest.mark.parametrize("path", [path for path, text in DOCSTRINGS.items() if blocks(text)])
def test_a_docstrings_example_runs(path, follow):
    follow(DOCSTRINGS[path], path)


class Parsed(BaseException):
    """Ends a command as soon as its own parser has accepted it."""


@pytest.fixture
def parses(folder, monkeypatch):
    calls = []

    def stopping(parse):
        def parse_args(parser, *arguments, **options):
            calls.append(parser)
            try:
                parsed = parse(parser, *arguments, **options)
            finally:
                calls.pop()
            # The first parser only chooses the command, and a parser may call others.
            if calls or (type(parser) is argparse.ArgumentParser and parser.prog == "hgru"):
                return parsed
            raise Parsed

        return parse_args

    for kind in (argparse.ArgumentParser, jsonargparse.ArgumentParser):
        monkeypatch.setattr(kind, "parse_args", stopping(kind.parse_args))

    def accepted(words):
        try:
            main(words)
        except Parsed:
            return True
        except SystemExit:
            pass
        return False

    return accepted


def commands_not_run(text):
    ran = [
        hgru_arguments(line)
        for block in blocks(text)
        for line in shell_lines(block)
        if block.runs and not NEEDS_MORE.search(line)
    ]
    return [words for words in commands(text) if words not in ran]


@pytest.mark.parametrize(
    "words", [words for text in PAGES.values() for words in commands_not_run(text)], ids=" ".join
)
def test_a_command_that_is_not_run_parses(words, parses):
    for config in (Path(word) for word in words if word.endswith(".json")):
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text('{"seed": 0}')
    assert parses(words)


def test_every_command_has_an_example_in_which_a_wrong_flag_would_be_noticed(parses):
    examples = {words[0]: words for text in PAGES.values() for words in commands(text)}
    assert examples.keys() == COMMANDS.keys()
    for words in examples.values():
        assert not parses([*words, "--no-such-flag"])
