"""`hgru compare`: print the methods of some runs side by side."""

import sys
from collections.abc import Sequence

from lightning_modules.cli.parsing import new_parser


def main(command: str, arguments: Sequence[str]) -> None:
    """Parse the arguments and print the comparison."""
    parser = new_parser(command)
    parser.add_argument("runs", nargs="+", help="Run folders, or folders of seeds.")
    parser.add_argument("--format", choices=["markdown", "csv", "latex"], default="markdown")
    parser.add_argument("--methods", nargs="+", help="Show only these.")
    parser.add_argument("--against", help="The method to pair with. By default, the best baseline.")
    parser.add_argument(
        "--metrics", nargs="+", help="Such as ndcg@10 or coverage@20. By default, recall@5 mrr@5."
    )
    parser.add_argument("--subset", default="all", help="Of the test targets.")
    options = parser.parse_args(arguments)

    from hgru_gym.evaluation.comparison import compare, headline
    from hgru_gym.evaluation.statistics import HEADLINE
    from hgru_gym.report.tables import FORMATS, escape_markdown

    frame = compare(
        options.runs,
        methods=options.methods,
        against=options.against,
        metrics=options.metrics or HEADLINE,
        subset=options.subset,
    )
    if options.format == "markdown":
        for run in options.runs:
            if sentence := headline(run):
                print(escape_markdown(f"{run}: {sentence}"), end="\n\n")
    sys.stdout.write(FORMATS[options.format](frame))
