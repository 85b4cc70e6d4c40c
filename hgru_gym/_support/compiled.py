"""numba compilation, with a disk cache that is never stale and whose failures do no harm."""

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

_ROOT = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(rb"^(?:from|import) (hgru_gym[\w.]*)", re.MULTILINE)


def compiled(**options: Any) -> Callable[[Callable], Callable]:
    """Return numba's `njit` decorator, with the machine code kept between processes."""

    def decorate(function: Callable) -> Callable:
        kernel = njit(**options)(function)
        with suppress(RuntimeError, OSError):  # as in a read-only container
            kernel._cache = _KernelCache(function)
        return kernel

    return decorate


class _KernelCache(FunctionCache):
    """Replaces the cache of numba, which watches only one file and raises its I/O errors."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _sources_digest(function.__code__.co_filename)

    @contextmanager
    def _guard_against_spurious_io_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # unpickling a damaged file can raise anything
            # The index is damaged, or points to code that could not be written.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


@cache
def _sources_digest(filename: str) -> str:
    """Return a digest of a source file and of all that it imports from this package."""
    digest = hashlib.sha256()
    files = [Path(filename)]
    for file in files:
        source = file.read_bytes()
        digest.update(source)
        for name in _OWN_IMPORT.findall(source):
            module = _ROOT.joinpath(*name.decode().split("."))
            found = sorted(module.rglob("*.py")) or [module.with_suffix(".py")]
            files += [one for one in found if one not in files]
    return digest.hexdigest()
