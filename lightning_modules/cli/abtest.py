"""`hgru abtest`: print the result so far of an A/B test."""

import json
from collections.abc import Sequence
from typing import Any

from lightning_modules.cli import plain_parser


def main(command: str, arguments: Sequence[str]) -> None:
    """Parse the arguments, and print the comparison of the arms and the verdict."""
    parser = plain_parser(command)
    add = parser.add_argument
    add("store", help="The SQLite file or database URL that `hgru serve --arms` wrote to.")
    add("--experiment", metavar="NAME", help="By default, the latest test.")
    add("--alpha", type=float, default=0.05, help="The risk of ever naming a wrong winner.")
    add("--cap", type=float, default=0.999, help="Cap users' totals at this quantile.")
    add("--json", action="store_true", help="Print the result as JSON.")
    options = parser.parse_args(arguments)

    from hgru_gym.recommender.server.abtest import abtest

    result = abtest(options.store, options.experiment, options.alpha, options.cap)
    if options.json:
        print(json.dumps(result, indent=1))
        return
    sizes = ", ".join(f"{count:,} in {arm}" for arm, count in result["users"].items())
    print(f"Test {result['experiment']}. Users: {sizes}.\n")
    print("Per user     Arm                  Mean   Difference from the control")
    for measure, comparison in result["measures"].items():
        for arm, figures in comparison["arms"].items():
            line = f"{measure:<13}{arm:<15}{figures['mean']:>10.3f}"
            if "low" in figures:
                line += "   {difference:+.3f} [{low:+.3f}, {high:+.3f}]".format(**figures)
            print(line + "   leads" * (arm == comparison["winner"]))
    print(f"\n{_verdict(result)}")


def _verdict(result: dict[str, Any]) -> str:
    if not result["sizes_match"]:
        return (
            "No winner: the arms' sizes do not match their shares, so the figures are biased. "
            "Look for requests that fail in one arm, and then start a new test."
        )
    if result["winner"]:
        return f"Winner: {result['winner']}."
    if any(comparison["winner"] for comparison in result["measures"].values()):
        return "No winner: an arm that leads on one measure is beaten on another."
    return "No winner yet. Keep the test running, and look again as often as you like."
