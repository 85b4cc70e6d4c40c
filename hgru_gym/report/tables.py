"""Formats a comparison as Markdown, CSV or LaTeX, with every name escaped."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import polars as pl

from hgru_gym.envs.render import printable
from hgru_gym.evaluation.comparison import LEVEL
from hgru_gym.evaluation.results import metric_title
from hgru_gym.evaluation.simulated import SIMULATED

_TEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "-[*"},  # would merge with a dash, or with the previous row
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
}
# ASCII, and the accented Latin letters that LaTeX sets with no package and in any encoding.
_TYPESET = re.compile("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĀ-ăĆ-ďĒ-ėĚ-ĥĨ-ĭİıŁ-ňŌ-ťŨ-űŴ-ž]")

# In the box, a table that is wider than the text spreads into both margins.
_LATEX_TABLE = r"""\begin{table}
\centering\scriptsize\setlength{\tabcolsep}{3pt}
\caption{%s}\medskip
\makebox[\linewidth]{%%
\begin{tabular}{%s}
\hline
%s
\hline
%s
\hline
\end{tabular}}
\end{table}
"""


class _Style(NamedTuple):
    """How one format writes the cells of a table."""

    escape: Callable[[str], str]
    format_figure: Callable[[str], str]
    plus_minus: str
    star: str
    max_metrics: int  # that stand side by side


def as_csv(frame: pl.DataFrame) -> str:
    """Return CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""
    return frame.with_columns(
        pl.col(pl.String).str.replace(r"^(\s*[-=+@]|[\t\r])", "'$1")
    ).write_csv()


def as_markdown(frame: pl.DataFrame) -> str:
    """Return a caption and a Markdown table for each group of runs with the same targets."""
    parts = []
    for caption, (header, *rows), names in _tables(frame, _MARKDOWN):
        rule = ["---"] * names + ["---:"] * (len(header) - names)
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        parts += [caption, "\n".join(lines)]
    return "\n\n".join(parts) + "\n"


def as_latex(frame: pl.DataFrame) -> str:
    """Return LaTeX `table` environments that need no package."""
    tables = []
    for caption, rows, names in _tables(frame, _LATEX):
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        columns = "l" * names + "r" * (len(rows[0]) - names)
        tables.append(_LATEX_TABLE % (caption, columns, header, "\n".join(body)))
    return "\n".join(tables)


def _tables(frame: pl.DataFrame, style: _Style) -> Iterator[tuple[str, list[list[str]], int]]:
    """Yield each table's caption, its rows from the header on, and its number of name columns."""
    part = pl.int_range(pl.len()).over("table", "run", "method") // style.max_metrics
    for table in frame.with_columns(part=part).partition_by("table", "part"):
        names = ["run", "method"] if table["run"].n_unique() > 1 else ["method"]
        tested = set(table.drop_nulls("gain")["metric"])
        header = [name.capitalize() for name in names]
        for metric in table["metric"].unique(maintain_order=True):
            header += [metric_title(metric), *(["Gain [95%]", "p"] if metric in tested else [])]
        rows = [list(map(style.escape, header))]
        for method in table.partition_by("run", "method"):
            cells = [style.escape(method[name][0]) for name in names]
            for row in method.iter_rows(named=True):
                cells += _cells(row, style)[: 3 if row["metric"] in tested else 1]
            rows.append(cells)
        yield style.escape(_caption(table, frame)), rows, len(names)


def _cells(row: Mapping[str, Any], style: _Style) -> list[str]:
    """Return the cells of one metric: the mean, the gain and the corrected p."""
    mean = gain = p = ""
    if row["mean"] is not None:
        mean = f"{row['mean']:.4f}" + (
            "" if row["sd"] is None else f"{style.plus_minus}{row['sd']:.4f}"
        )
    if row["gain"] is not None:
        gain = f"{row['gain']:+.4f}" + style.star * bool(row["significant"])
        gain += "" if row["low"] is None else f" [{row['low']:+.4f}, {row['high']:+.4f}]"
    if row["p_holm"] is not None:
        p = "<0.001" if row["p_holm"] < 0.001 else f"{row['p_holm']:.3f}"
    return [style.format_figure(cell) if cell else "" for cell in (mean, gain, p)]


def _caption(table: pl.DataFrame, frame: pl.DataFrame) -> str:
    first = table.row(0, named=True)
    if first["subset"].startswith(SIMULATED):
        return (
            f"{first['run']}: {first['targets']:,} episodes, {first['subset']}. Figures are an "
            "episode's totals, and gains are over neutral. No real user has met these policies."
        )
    seeds = sorted(set(table["seeds"]))
    subset = "" if first["subset"] == "all" else f" ({first['subset']})"
    words = [f"{first['against_run']}: {first['targets']:,} test targets{subset}."]
    if seeds[-1] > 1:
        counts = " or ".join(map(str, seeds))
        words.append(f"Means over {counts} seeds, with their standard deviation.")
    if table["gain"].count():
        words.append(
            f"Gains are over its {first['against']}, paired by user. p is Wilcoxon's, with Holm's "
            f"correction for {frame['p'].count()} test(s). A star marks p under {LEVEL} with "
            "an interval that excludes zero."
        )
    if frame.filter(subset=first["subset"])["table"].n_unique() > 1:
        words.append("Runs with other targets are not paired with these.")
    return " ".join(words)


def escape_markdown(text: str) -> str:
    """Return `text` with a backslash before each character that Markdown would interpret."""
    # An underscore within a word is plain. What begins a line could start a list or a heading.
    signs = r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=\d)[.)](?= )|:(?=//)"
    return re.sub(signs, r"\\\g<0>", printable(text))


def _escape_latex(text: str) -> str:
    """Escape LaTeX's special characters, and give any that pdfLaTeX cannot set by its code."""
    return "".join(
        _TEX.get(sign, sign) if _TYPESET.match(sign) else f"(U+{ord(sign):04X})" for sign in text
    )


_MARKDOWN = _Style(escape_markdown, str, " ± ", r"\*", sys.maxsize)
_LATEX = _Style(
    _escape_latex, lambda cell: "$" + cell.replace(" [", r"\ [") + "$", r" \pm ", "^{*}", 2
)
FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
