"""`hgru dashboard`."""

from collections.abc import Sequence

from lightning_modules.cli.parsing import new_parser, require_extra


def main(command: str, arguments: Sequence[str]) -> None:
    parser = new_parser(command)
    parser.add_argument("--entity", help="By default WANDB_ENTITY, or else the login's own.")
    parser.add_argument("--project", help="By default WANDB_PROJECT, or else hgru-gym.")
    options = parser.parse_args(arguments)
    require_extra("wandb_workspaces", "dashboard")

    from lightning_modules.tracking.dashboard import publish

    print(publish(options.entity, options.project))
