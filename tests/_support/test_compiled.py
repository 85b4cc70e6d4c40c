"""numba's disk cache, in a small copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hgru_gym._support import compiled

KERNEL = """
from hgru_gym._support.compiled import compiled
from hgru_gym.between import FACTOR

@compiled()
def scale(value):
    return value * FACTOR
"""
CALL = "from hgru_gym.kernel import scale; print(scale(1), len(scale.stats.cache_hits))"
# Small files, such as the index, still fit.
FULL_DISK = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled") / "hgru_gym"
    (folder / "_support").mkdir(parents=True)
    shutil.copy(Path(compiled.__file__), folder / "_support")
    (folder / "__init__.py").touch()
    (folder / "kernel.py").write_text(KERNEL)
    (folder / "between.py").write_text("from hgru_gym.constants import FACTOR")
    (folder / "constants.py").write_text("FACTOR = 2")
    assert call(folder) == (2, False)
    return folder


@pytest.fixture
def package(original, tmp_path):
    """A copy of the package, whose kernel has been compiled once."""
    return shutil.copytree(original, tmp_path / "hgru_gym")


def call(package, setup=""):
    """Return the kernel's result in a new process, and whether it came from the cache."""
    command = [sys.executable, "-B", "-c", setup + CALL]
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    output = subprocess.check_output(command, cwd=package.parent, env=environment, text=True)
    result, hits = output.split()
    return int(result), hits == "1"


def test_a_constant_from_another_file_is_never_stale(package):
    assert call(package) == (2, True)
    (package / "constants.py").write_text("FACTOR = 3")
    assert call(package) == (3, False)


def test_a_full_disk_raises_nothing_and_leaves_no_stale_code(package):
    (package / "kernel.py").write_text(KERNEL.replace("* FACTOR", "* FACTOR * 2"))
    assert [call(package, FULL_DISK), call(package)] == [(4, False), (4, False)]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_an_empty_cache_file_is_replaced(package, suffix):
    (file,) = package.rglob(f"*.{suffix}")
    file.write_bytes(b"")
    assert [call(package), call(package)] == [(2, False), (2, True)]
