"""The Optuna study that workers share. A URL may hold a password, so none is ever shown."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError, StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy.engine import URL, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from hgru_gym.errors import InputError, require
from hgru_gym.runs.settings import require_same
from hgru_gym.runs.upgrade import upgrade_search_basis

# A trial whose worker has been silent for the grace period is marked as failed.
_HEARTBEAT_SECONDS = 30
_GRACE_SECONDS = 600
_CREATION_SECONDS = 10
_BASIS = "basis"
DATABASE = "optuna.db"


def local_url(folder: Path) -> str:
    """Return the URL of the SQLite database in a search's folder."""
    return URL.create("sqlite", database=str(folder.resolve() / DATABASE)).render_as_string()


@contextmanager
def open_storage(url: str) -> Iterator[RDBStorage]:
    """Yield the storage at `url`. Its failures, now or in the block, become an `InputError`."""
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


def join_study(storage: RDBStorage, name: str, basis: Mapping[str, Any]) -> optuna.Study:
    """Create or load a study. `basis` is all that must be equal for trials to be comparable."""
    try:
        study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
    except DuplicatedStudyError:
        study = optuna.load_study(storage=storage, study_name=name)
        # Its creator may be about to write the basis.
        deadline = time.monotonic() + _CREATION_SECONDS
        while _is_blank(study) and time.monotonic() < deadline:
            time.sleep(0.2)
    if _is_blank(study):
        study.set_user_attr(_BASIS, json.loads(json.dumps(basis, default=asdict)))
    stored = study.user_attrs.get(_BASIS)
    subject = f"The study {name!r}"
    advice = "or name a new one with --study"
    if stored is None or study.direction != optuna.study.StudyDirection.MAXIMIZE:
        raise InputError(f"{subject} was not made by `hgru tune`: delete it, {advice}.")
    require(
        stored["log"] == basis["log"],
        f"{subject} is of another log: give its log and data settings, {advice}.",
    )
    require_same(upgrade_search_basis(stored), basis, subject, f"repeat its settings, {advice}")
    return study


def _is_blank(study: optuna.Study) -> bool:
    return _BASIS not in study.user_attrs and not study.trials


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
    connect = partial(
        RDBStorage,
        url,
        {"connect_args": {"timeout": 60}} if is_file else {"pool_pre_ping": True},
        heartbeat_interval=_HEARTBEAT_SECONDS,
        grace_period=_GRACE_SECONDS,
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
