import hashlib

import numpy as np

from hgru_gym.data.demo import demo_log
from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from hgru_gym.evaluation.targets import Targets
from hgru_gym.runs import DEMO_RUN, Run
from tests.support import tiny_log


def test_the_log_that_other_tests_rest_on_never_changes():
    digest = hashlib.sha256(tiny_log().write_csv().encode()).hexdigest()
    assert digest.startswith("daaf020dcc69b36a")


def test_the_bundled_run_is_of_the_demo_log_with_its_new_items_and_users():
    log, run = prepare(demo_log(), DataSettings())[0], Run(DEMO_RUN)
    assert run.holds(log) and log.is_forward
    assert not run.metadata("agents/agent")["neutral"]
    subsets = Targets.of(log, log.sessions("test")).subsets
    assert subsets["cold_items"].sum() > 100 and subsets["cold_users"].sum() > 100
    in_order = log.session_of_event[np.argsort(log.times, kind="stable")]
    assert np.count_nonzero(np.diff(in_order)) > 2 * len(log.session_lengths)
