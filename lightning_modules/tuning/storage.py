"""The Optuna study that workers share. A URL may hold a password, so none is ever shown."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, StorageInternalError
from optuna.pruners import BasePruner
from optuna.samplers import BaseSampler
from optuna.storages import RDBStorage
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from hgru_gym.errors import InputError, require
from hgru_gym.runs.settings import require_same
from hgru_gym.runs.upgrade import upgrade_search_basis

# A trial whose worker has been silent for the grace period is marked as failed.
_HEARTBEAT_SECONDS, _GRACE_SECONDS = 30, 600
_CREATION_SECONDS = 10
_BASIS = "basis"
DATABASE = "optuna.db"


def local_url(folder: Path) -> str:
    return URL.create("sqlite", database=str(folder.resolve() / DATABASE)).render_as_string()


@contextmanager
def opened(url: str) -> Iterator[RDBStorage]:
    """The storage at `url`. Its failures, then and later, become one line."""
    parsed = _parse(url)
    try:
        storage = _connect(url, parsed)
        try:
            yield storage
        finally:
            storage.remove_session()
            storage.engine.dispose()
    except (SQLAlchemyError, StorageInternalError) as error:
        cause = error.__cause__ or error
        reason = str(getattr(cause, "orig", cause))
        for secret in (parsed.password, *parsed.normalized_query.get("password", ())):
            reason = reason.replace(secret, "***") if secret else reason
        raise InputError(
            f"The study's storage failed ({reason}): check --storage and its database, and "
            "repeat the command."
        ) from None


def join_study(
    storage: RDBStorage,
    name: str,
    basis: Mapping[str, Any],
    sampler: BaseSampler,
    pruner: BasePruner,
) -> optuna.Study:
    """Create or load a study. `basis` is all that must be equal for trials to be comparable."""
    options: dict[str, Any] = {"storage": storage, "sampler": sampler, "pruner": pruner}
    try:
        study = optuna.create_study(study_name=name, direction="maximize", **options)
    except DuplicatedStudyError:
        study = optuna.load_study(study_name=name, **options)
        # Its creator may be about to write the basis.
        deadline = time.monotonic() + _CREATION_SECONDS
        while _is_blank(study) and time.monotonic() < deadline:
            time.sleep(0.2)
    if _is_blank(study):
        study.set_user_attr(_BASIS, json.loads(json.dumps(basis, default=asdict)))
    stored, way_out = study.user_attrs.get(_BASIS), "or name a new one with --study"
    if stored is None or study.direction != optuna.study.StudyDirection.MAXIMIZE:
        raise InputError(f"The study {name!r} was not made by `hgru tune`: delete it, {way_out}.")
    require(
        stored["log"] == basis["log"],
        f"The study {name!r} is of another log: give its log and data settings, {way_out}.",
    )
    require_same(
        upgrade_search_basis(stored),
        basis,
        f"The study {name!r}",
        f"repeat its settings, {way_out}",
    )
    return study


def _is_blank(study: optuna.Study) -> bool:
    return _BASIS not in study.user_attrs and not study.get_trials(deepcopy=False)


def _parse(url: str) -> URL:
    with suppress(ArgumentError, ValueError):
        parsed = make_url(url)
        parsed.get_dialect()
        # A bare @ in a password would put the rest of it into the host, and into errors.
        if "@" not in (parsed.host or ""):
            return parsed
    raise InputError(
        "--storage is not a database URL: write it as sqlite:///FILE or "
        "postgresql://USER:PASSWORD@HOST/DATABASE, with special characters percent-encoded."
    )


def _connect(url: str, parsed: URL) -> RDBStorage:
    is_file = parsed.get_backend_name() == "sqlite"
    require(
        not is_file or parsed.database not in (None, "", ":memory:"),
        "--storage names no file: write it as sqlite:///FILE.",
    )
    engine: dict[str, Any] = (
        {"connect_args": {"timeout": 60}} if is_file else {"pool_pre_ping": True}
    )

    def connect() -> RDBStorage:
        return RDBStorage(
            url, engine, heartbeat_interval=_HEARTBEAT_SECONDS, grace_period=_GRACE_SECONDS
        )

    try:
        return connect()
    except ImportError as error:
        raise InputError(
            f"The driver for --storage is missing ({error.__cause__ or error}): install it."
        ) from None
    except DBAPIError:
        # Workers that start together on an empty database race to create its tables.
        time.sleep(1)
        return connect()
