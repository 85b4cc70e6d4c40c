import numpy as np
import pytest
import torch

from hgru_gym.data.log import Split
from hgru_gym.envs.observations import observe
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.models.trace import Trace
from hgru_gym.signals import table
from hgru_gym.signals.families import FAMILIES
from hgru_gym.signals.selection import CANDIDATES, FROM_MODEL
from hgru_gym.signals.table import FEATURES, LEVELS, SIGNALS
from tests.signals.plain_signals import Moment, Plain
from tests.signals.small_worlds import model_of, random_sessions, small_trace, timed_log

SMALL = {
    "past": {"tally_window": 12, "occurrences": 4, "occurrence_scale": 9.0, "tally_scale": 7.0},
    "session": {"window": 6, "tally_window": 6, "occurrences": 4, "occurrence_scale": 3.0},
    "crowd": {"occurrences": 9},
    "live": {
        "window": 90,
        "occurrences": 5,
        "occurrence_scale": 20.0,
        "tally_window": 30,
        "tally_scale": 10.0,
    },
}
ROUNDING = 0.51 / LEVELS


@pytest.fixture(params=["small windows", "real windows"])
def windows(request, monkeypatch):
    if request.param == "small windows":
        monkeypatch.setattr(table, "_BLOCK_ROWS", 7)
        for name, changes in SMALL.items():
            monkeypatch.setitem(FAMILIES, name, FAMILIES[name]._replace(**changes))


def assert_are_the_candidates(items, plain):
    top = min(FROM_MODEL, len(plain.best))
    assert items[:top] == plain.best[:top]
    assert len(set(items)) == len(items) == min(CANDIDATES, len(plain.mixture))
    least = min((plain.mixture[item] for item in items[top:]), default=0)
    assert all(plain.mixture[item] <= least * 1.0001 for item in plain.mixture.keys() - {*items})


@pytest.mark.parametrize(
    ("n_items", "known", "forward", "split"),
    [
        (9, 6, True, "environment"),
        (400, 150, True, "train"),
        (60, 60, False, "environment"),
        (300, 300, False, "train"),
    ],
)
def test_candidates_signals_and_features_follow_the_plain_loops(
    n_items, known, forward, split, windows
):
    trace = small_trace(n_items, n_items, known, forward, split)
    log, rng = trace.log, np.random.default_rng(0)
    assert (log.session_lengths == 1).any() and len(set(log.times)) < len(log.times) / 2
    assert (log.past_counts < log.session_numbers).any() == forward
    replay = Replay(trace, np.arange(len(log.session_times)), EnvSettings())
    cursors = replay.decisions()
    cursors = cursors.take(torch.from_numpy(rng.permutation(len(cursors))[:30]))
    tables = (cursors[name].numpy() for name in table.Candidates._fields)
    used = set()
    for number, seen, state, items, logp, levels, features in zip(
        cursors.slot, cursors.length, cursors.state, *tables, strict=True
    ):
        plain = Plain(Moment(log, int(number), int(seen), split), trace.model.network, state)
        real = items >= 0
        items = items[real].tolist()
        assert_are_the_candidates(items, plain)
        np.testing.assert_allclose(logp[real], list(map(plain.logp, items)), atol=1e-4)
        signals = {item: plain.signals(item) for item in items}
        for name, found in zip(SIGNALS, levels / LEVELS, strict=True):
            wanted = [signals[item][name] for item in items]
            assert np.abs(found[real] - wanted).max() < ROUNDING, name
            assert not found[~real].any(), name
        wanted = plain.features(signals)
        for name, found in zip(FEATURES, features, strict=True):
            assert abs(found - wanted[name]) < (ROUNDING if "peak" in name else 1e-4), name
        used |= {name for name in FEATURES if wanted[name]}
    if n_items < FROM_MODEL:  # where everything recurs, nothing above was compared only as zero
        assert used == set(FEATURES)


def with_another_future(sessions, number, seen, kept, n_items, rng):
    """From the moment on, events get other items and later times, and there are more of them."""
    own_times = sessions[number][2]
    clock, changed = own_times[max(seen - 1, 0)], []
    for index, (user, split, times, items) in enumerate(sessions):
        later = np.arange(len(times)) >= seen if index == number else times >= clock
        if not kept(index, user) and later.any():
            items = np.where(later, (items + rng.integers(1, n_items, len(items))) % n_items, items)
            times = times + later * (np.arange(len(times)) > 0) * rng.integers(2)
            if index != number:
                times, items = np.append(times, times[-1]), np.append(items, 0)
        changed.append((user, split, times, items))
    stranger = sessions[-1][0] + 1, Split.TEST, np.full(9, clock), rng.integers(n_items, size=9)
    return [*changed, stranger]


@pytest.mark.parametrize("forward", [True, False])
@pytest.mark.parametrize(("split", "seed"), [("environment", 0), ("environment", 1), ("train", 2)])
def test_nothing_at_or_after_a_moment_changes_what_is_known_then(split, seed, forward, windows):
    n_items, rng = (12, 150, 150)[seed], np.random.default_rng(seed)
    sessions = random_sessions(seed, n_items, forward)
    model, log = model_of(n_items * 2 // 3, seed, split), timed_log(sessions, n_items, forward)
    action = torch.rand(1, len(SIGNALS) + 1, generator=torch.Generator().manual_seed(seed)) - 0.5
    fitted = set(log.sessions(split))

    def known_at(sessions, number, seen):
        log = timed_log(sessions, n_items, forward)
        replay = Replay(Trace(model, log), np.array([number]), EnvSettings())
        cursor = replay.at(torch.tensor([0]), torch.tensor([seen]))
        tables = [cursor[name] for name in table.Candidates._fields]
        return [*tables, observe(cursor), replay.strategy.scores(cursor, action)]

    for number in rng.choice(sorted(set(range(len(sessions))) - fitted), 8):
        seen = int(rng.integers(len(sessions[number][2])))

        def kept(index, user, number=number):
            """The thesis's split lets a model learn from the future, and sessions overlap."""
            is_past = user == sessions[number][0] and index < number
            return not forward and (index in fitted or is_past)

        other = with_another_future(sessions, number, seen, kept, n_items, rng)
        ours, theirs = (known_at(one, number, seen) for one in (sessions, other))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
        assert not ours[3].equal(known_at(other, number, seen + 1)[3])
