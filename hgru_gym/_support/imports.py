"""The allow-list for imports: loading a run imports only what the user has allowed."""

import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

from hgru_gym.errors import InputError, require

VARIABLE = "HGRU_GYM_ALLOW_IMPORTS"
OWN_BACKBONE = "hgru_gym.HGRU4REC"


def allow_imports(*paths: str) -> None:
    """Let runs import these paths, such as `models.Mine`, in this process and those it starts.

    Examples:
        ```python
        import hgru_gym

        hgru_gym.allow_imports("my_models.Lstm")  # before opening a run that was trained with it
        ```
    """
    for path in paths:
        require_import_path(path)
    if new := [path for path in paths if path not in _allowed()]:
        os.environ[VARIABLE] = ",".join(filter(None, [os.environ.get(VARIABLE), *new]))


def allowed_import(path: str) -> Any:
    """Import and return what `path` names, if the user has allowed it."""
    require_import_path(path)
    require(
        path in _allowed(),
        f"This needs to import {path}, which runs that code. If you trust it, pass --allow-import "
        f"{path}, call hgru_gym.allow_imports({path!r}), or set {VARIABLE}={path}.",
    )
    try:
        return resolve(path)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} cannot be imported ({error}): install its module, or work in its folder."
        ) from error


def resolve(path: str) -> Any:
    """Import `path`, also from the working directory, which a console script does not search."""
    sys.path.append(folder := str(Path.cwd()))
    try:
        return pkgutil.resolve_name(path)
    finally:
        del sys.path[-1 - sys.path[::-1].index(folder)]


def require_import_path(path: object) -> None:
    """Refuse anything but a dotted name, such as `models.Mine`."""
    require(
        isinstance(path, str) and "." in path and all(map(str.isidentifier, path.split("."))),
        f"{path!r} is no import path: name a module and something at its top, as in models.Mine.",
    )


def _allowed() -> list[str]:
    return [OWN_BACKBONE, *os.environ.get(VARIABLE, "").replace(",", " ").split()]
