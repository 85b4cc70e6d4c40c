"""`hgru serve`: answer HTTP requests with a run's recommender."""

import argparse
import gc
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hgru_gym.errors import InputError, require
from lightning_modules.cli import plain_parser

if TYPE_CHECKING:
    from fastapi import FastAPI

# Workers are new processes, which inherit the settings through this environment variable.
_SETTINGS = "HGRU_GYM_SERVER_SETTINGS"


def _parse(command: str, arguments: Sequence[str]) -> argparse.Namespace:
    parser = plain_parser(command)
    add = parser.add_argument
    add("run", help="The run folder. If it is a link, the server follows it when it changes.")
    add("--store", default="events.sqlite", help="A SQLite file, or a database URL.")
    add("--host", default="127.0.0.1", help="Any address but a loopback one needs a token.")
    add("--port", type=int, default=8000)
    add("--workers", type=int, default=1, help="Processes. Each uses one core.")
    add(
        "--token",
        type=str.strip,
        default=os.environ.get("HGRU_GYM_TOKEN"),
        help="The secret that clients must send. Prefer HGRU_GYM_TOKEN, which `ps` does not show.",
    )
    add(
        "--arms",
        nargs="+",
        metavar="AGENT",
        help="Split users among these agents, the control first. `neutral` is the model alone.",
    )
    add("--shares", nargs="+", type=float, help="The arms' sizes, such as 90 10. Default: equal.")
    add("--experiment", metavar="NAME", help="The test's name. A new name starts a new test.")
    add("--device", default="auto", help="A torch device.")
    return parser.parse_args(arguments)


def main(command: str, arguments: Sequence[str]) -> None:
    """Check the settings, and serve until interrupted."""
    options = vars(_parse(command, arguments))
    host, port, workers = map(options.pop, ("host", "port", "workers"))
    require(workers >= 1, "--workers must be at least 1.")
    require(0 <= port < 65536, "--port must be from 0 to 65535.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # batches are too small to gain from more
    with tempfile.TemporaryDirectory(prefix="hgru-metrics-") as metrics_folder:
        if workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_folder
        try:
            import uvicorn

            from hgru_gym.recommender.server.app import is_loopback
        except ModuleNotFoundError as error:
            raise InputError(f"{error}: install the extra, `pip install '.[serve]'`.") from error
        require(
            is_loopback(host) or options["token"],
            f"--host {host} would let other machines read and change your users' data: set "
            "HGRU_GYM_TOKEN to a secret, and have clients send `Authorization: Bearer SECRET`.",
        )
        os.environ[_SETTINGS] = json.dumps(options)
        # Loading here reports a wrong run, store or arm once, before anything listens.
        app: FastAPI | str = load_app()
        if workers > 1:
            app = f"{__name__}:load_app"
            gc.collect()  # the supervisor needs no copy of the run
        uvicorn.run(
            app,
            factory=workers > 1,
            host=host,
            port=port,
            workers=workers,
            access_log=False,
            timeout_worker_healthcheck=60,  # a worker that is loading a large run answers late
        )


def load_app() -> "FastAPI":
    """Return a worker's application, with the settings that `main` left in the environment."""
    from hgru_gym.recommender import UnknownItemsWarning, UnknownUsersWarning
    from hgru_gym.recommender.server.app import create_app
    from hgru_gym.recommender.server.worker import ServerSettings

    for routine in (UnknownItemsWarning, UnknownUsersWarning):
        warnings.simplefilter("ignore", routine)
    # A request gives up the GIL in each torch call. While another thread loads a run, the default
    # interval would make it wait 5 ms every time.
    sys.setswitchinterval(0.0001)
    return create_app(ServerSettings(**json.loads(os.environ[_SETTINGS])))
