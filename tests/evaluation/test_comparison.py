import csv
import io
import re
import shutil
import subprocess

import numpy as np
import polars as pl
import pytest

import hgru_gym
from hgru_gym.evaluation.statistics import holm
from hgru_gym.report.tables import as_csv, as_latex, as_markdown
from lightning_modules.cli import main
from tests.support import BOOST, write_tiny_inputs

SERVED = "hgru4rec+agent"
NAMES = [
    "=1|2",
    "@SUM(A1)",
    "-3",
    "[a](b) *c* _d_ `e` <i>f</i> &amp; ~~g~~",
    r"50% $x_1^2$ #3 & {\bad} ~ \| --",
    "*'Été' \"ours\" \N{GREEK SMALL LETTER ALPHA}",
]


@pytest.fixture(scope="module")
def seeds(boost_run, tmp_path_factory):
    """The folder of `hgru run --seeds 2`, whose first seed was there already."""
    folder = tmp_path_factory.mktemp("seeds")
    shutil.copytree(boost_run.path, folder / "out" / "seed-0")
    arguments = write_tiny_inputs(folder, BOOST)
    assert (
        main(
            [
                "run",
                str(boost_run.path),
                *arguments[1:],
                "--out",
                str(folder / "out"),
                "--seeds",
                "2",
            ]
        )
        == 0
    )
    return folder / "out"


@pytest.fixture(scope="module")
def awkward(seeds, tiny_run):
    frame = hgru_gym.compare(
        [seeds, seeds / "seed-1", tiny_run], metrics=["ndcg@10", "popularity_bias@5"]
    )
    old = frame["method"].unique(maintain_order=True)[: len(NAMES)].to_list()
    return frame.with_columns(
        pl.col("method").replace(old, NAMES),
        pl.col("run", "against_run").str.replace(".*/", "[a]_b%\n"),
    )


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.9]).tolist() == pytest.approx([0.09, 0.04, 0.09, 0.9])
    assert holm([0.6, 0.7]).tolist() == [1, 1]


def test_seeds_give_the_studys_figures_and_no_thesis_agents(seeds):
    study, rows = hgru_gym.Run(seeds / "seed-0").read_json("../study.json"), []
    assert study["seeds"] == [0, 1] and list(study["agents"]) == ["agent"]
    assert "gru4rec" not in study["test"]
    frame = hgru_gym.compare(seeds, against=SERVED, metrics=["recall@5", "ndcg@100", "coverage@20"])
    for row in frame.iter_rows(named=True):
        method, metric = row["method"], row["metric"]
        assert row["mean"] == pytest.approx(study["test"][method]["all"][metric])
        if row["gain"] is not None:
            lead = study["paired"][SERVED][method]["all"][metric]
            assert (-row["high"], row["p"]) == pytest.approx((lead["low"], lead["p"]))
            rows.append(row)
    assert len(rows) == 2 * (len(study["test"]) - 1)
    assert [row["p_holm"] for row in rows] == holm([row["p"] for row in rows]).tolist()
    assert {row["significant"] for row in rows} == {True, False}
    assert all(
        row["p_holm"] < 0.05 and row["low"] * row["high"] > 0 for row in rows if row["significant"]
    )
    own = [one["recall@5"] for one in study["by_seed"][SERVED]]
    assert frame.filter(method=SERVED)["sd"][0] == pytest.approx(np.std(own, ddof=1))


def test_only_runs_with_the_same_targets_are_paired(boost_run, forward_run, tiny_run):
    frame = hgru_gym.compare(
        [boost_run, tiny_run, forward_run], methods="rules", against="markov", metrics="mrr@5"
    )
    paths = [str(run.path) for run in (boost_run, forward_run, tiny_run)]
    rules = frame.filter(method="rules")
    assert rules.select("table", "run", "against_run").rows() == [
        (1, paths[0], paths[0]),
        (1, paths[1], paths[0]),
        (2, paths[2], paths[2]),
    ]
    test = boost_run.read_json("results.json")["test"]
    assert rules["gain"][1] == pytest.approx(
        test["rules"]["all"]["mrr@5"] - test["markov"]["all"]["mrr@5"]
    )
    assert "not paired" in as_markdown(frame)


def test_subsets_that_are_empty_or_the_openings(tiny_run):
    assert hgru_gym.compare(tiny_run, subset="cold_users")["mean"].is_null().all()
    first = hgru_gym.compare(tiny_run, subset="opening").row(0, named=True)
    expected = tiny_run.read_json("results.json")["test"][first["method"]]["opening"]
    assert first["mean"] == pytest.approx(expected["recall@5"])


@pytest.mark.parametrize("flag", ["--methods", "--against", "--metrics", "--subset", "nowhere"])
def test_the_command_names_what_is_wrong(tiny_run, capsys, flag):
    assert main(["compare", str(tiny_run.path), flag, "nothing"]) == 1
    assert re.search("Unknown .* 'nothing'|no run at .*nowhere", capsys.readouterr().err)


def test_the_command_prints_the_frame(seeds, capsys):
    assert main(["compare", str(seeds), "--format", "csv"]) == 0
    assert pl.read_csv(io.StringIO(capsys.readouterr().out)).equals(hgru_gym.compare(seeds))


def test_names_stay_text_in_markdown_and_csv(awkward):
    page = as_markdown(awkward)
    assert r"| =1\|2 |" in page and r"| 50% \$x_1^2\$ \#3 \& {\\bad} \~ \\\| -- |" in page
    assert r"| \[a\](b) \*c\* \_d\_ \`e\` \<i\>f\</i\> \&amp; \~\~g\~\~ |" in page
    assert r"| \[a\]\_b%\\nseed-1 |" in page
    methods = {row["method"] for row in csv.DictReader(io.StringIO(as_csv(awkward)))}
    assert methods >= {*(f"'{name}" for name in NAMES[:3]), *NAMES[3:]}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_no_package(awkward, tmp_path):
    every = pl.lit("".join(map(chr, range(0x250))))
    body = as_latex(awkward) + as_latex(awkward.head(1).with_columns(method=every))
    document = f"\\documentclass{{article}}\n\\begin{{document}}\n{body}\\end{{document}}\n"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]
    assert r"50\% \$x\_1\textasciicircum{}2\$ \#3 \& \{\textbackslash{}bad\}" in body
