"""Default runs must stay accurate.

The floors leave room for other seeds, thread counts and CPUs. Those of the two models are high
enough to fail a model with half the default hidden size and epochs.
"""

from pathlib import Path

import pytest

from lightning_modules.pipeline import run_pipeline
from tests.support import QUIET

RETAIL = Path(__file__).parents[2] / "shared/data/online_retail.csv.gz"


def check_default_run(source, out, floors):
    results = run_pipeline(source, out, fitter=QUIET)
    too_low = {
        (method, metric): found
        for method, pair in floors.items()
        for metric, floor in zip(("recall@5", "mrr@5"), pair, strict=True)
        if (found := results["test"][method]["all"][metric]) < floor
    }
    assert not too_low
    assert results["best_baseline"]["verdict"] == "helped"


def test_a_default_run_on_the_demo(tmp_path):
    floors = {
        "environment": (0.248, 0.146),
        "hgru4rec": (0.256, 0.158),
        "hgru4rec+agent": (0.350, 0.235),
        "rules-live": (0.318, 0.214),
    }
    check_default_run(None, tmp_path, floors)


@pytest.mark.skipif(not RETAIL.exists(), reason="needs the Online Retail log")
def test_a_default_run_on_online_retail(tmp_path):
    floors = {
        "environment": (0.221, 0.142),
        "hgru4rec": (0.239, 0.154),
        "hgru4rec+agent": (0.306, 0.208),
        "rules-live": (0.256, 0.171),
    }
    check_default_run(RETAIL, tmp_path, floors)
