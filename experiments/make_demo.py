"""Rebuild the small run that ships in the package, from the synthetic demo log."""

import shutil
import tempfile
from pathlib import Path

from hgru_gym.models.settings import ModelSettings
from hgru_gym.runs import DEMO_RUN
from lightning_modules.pipeline import run_pipeline
from lightning_modules.presets import RunSettings

LEFT_OUT = (".*", "logs", "checkpoints", "ranks", "ranks.parquet", "report.html", "results.json")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # The thesis's state size, as `HGRU4REC-v0` is the thesis's environment.
        run_pipeline(None, Path(folder), RunSettings(model=ModelSettings(hidden_size=100)))
        shutil.rmtree(DEMO_RUN, ignore_errors=True)
        shutil.copytree(folder, DEMO_RUN, ignore=shutil.ignore_patterns(*LEFT_OUT))
        DEMO_RUN.chmod(0o755)
