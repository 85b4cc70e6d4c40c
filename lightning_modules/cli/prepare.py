"""`hgru prepare`: read, filter and split a log, and store it as a run with no models yet."""

from collections.abc import Sequence

from hgru_gym.runs.claim import claimed, free_folder
from hgru_gym.runs.prepared import Prepared
from lightning_modules.cli.parsing import add_data_flags, data_settings, new_parser


def main(command: str, arguments: Sequence[str]) -> None:
    parser = new_parser(command)
    add_data_flags(parser)
    parser.add_argument("--overwrite", action="store_true", help="Replace a run that is in --out.")
    options = parser.instantiate(parser.parse_args(arguments))
    out = free_folder(options.out)
    prepared = Prepared.of(options.log, data_settings(options), options["items"])
    with claimed(out, prepared, options.overwrite):
        print(prepared.describe())
