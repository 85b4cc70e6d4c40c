import numpy as np
import pytest

from hgru_gym.baselines.live import LiveRules, Trending
from tests.baselines.small_logs import forward_log


def plain_scores(log, target):
    """The trend and the live rules, as docs/baselines.md gives them."""
    sessions, opens = log.session_of_event, target in log.session_offsets
    known = [
        e
        for e in np.argsort(log.times, kind="stable")
        if log.times[e] < log.times[target - (not opens)]
    ]
    trend, rules = np.zeros((2, log.n_items))
    for age, event in enumerate(reversed(known)):
        trend[log.items[event]] += (1 + age / 200) ** -2
        if opens or log.items[event] != log.items[target - 1]:
            continue
        for steps in range(1, 7):
            if event + steps in known and sessions[event + steps] == sessions[event]:
                weight = 1 if steps == 1 else 0.3 / (steps - 1)
                rules[log.items[event + steps]] += weight / (1 + age / 2000)
    return trend, rules + trend / 1000


def test_the_live_baselines_match_a_plain_loop():
    log = forward_log(0)
    targets = log.events(log.sessions("test"))[::3]
    expected = np.stack([plain_scores(log, target) for target in targets], 1)
    for method, scores in zip((Trending, LiveRules), expected, strict=True):
        assert method(log).scores(targets).toarray() == pytest.approx(scores, rel=1e-4)
