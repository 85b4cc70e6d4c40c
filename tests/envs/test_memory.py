import numpy as np
import pytest
import torch

from hgru_gym.envs.memory import FEATURES, READS, reads, timeline
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.models.trace import Trace
from tests import references
from tests.support import log_of, random_model, random_users


def read_sessions(trace, sessions):
    """The states, the reads and the features after each event."""
    replay = Replay(trace, sessions, EnvSettings("memory"))
    rows = np.delete(np.arange(len(replay.neutral_ranks)), replay.first_rows)
    batch = replay.at_rows(torch.from_numpy(rows))
    return {name: batch[name] for name in ("states", "reads", "features")}


def assert_follows_reference(users, chosen, **limits):
    log = log_of(users, 30)
    model = random_model(log)
    sessions = np.arange(len(log.session_users))[chosen]
    tables = read_sessions(Trace(model, log), sessions)
    found_reads, found_features = tables["reads"], tables["features"]
    row = 0
    for session in sessions:
        history = users[log.session_users[session]][: log.session_numbers[session] + 1]
        for t in range(len(history[-1])):
            plain_reads, plain = references.memory(model, history, t, **limits)
            assert plain.keys() == FEATURES.keys()
            for name, found in zip(READS, found_reads[row], strict=True):
                np.testing.assert_allclose(found, plain_reads[name], atol=2e-4, err_msg=name)
            for (name, bounds), found in zip(FEATURES.items(), found_features[row], strict=True):
                assert found == pytest.approx(np.clip(float(plain[name]), *bounds), abs=2e-4), name
            row += 1
    assert row == len(found_reads) > 0


@pytest.mark.parametrize("seed", range(3))
def test_reads_and_features_follow_the_reference(seed):
    assert_follows_reference(random_users(seed, 4, 30, (1, 5), (1, 10)), slice(None))


@pytest.mark.parametrize("seed", range(3))
def test_they_do_at_the_limits_of_memory_window_piece_and_batch(seed, monkeypatch):
    monkeypatch.setattr(timeline, "MEMORY_SIZE", 11)
    for module in (timeline, reads):
        monkeypatch.setattr(module, "SESSION_WINDOW", 6)
    monkeypatch.setattr(timeline, "_SPAN", 4)
    monkeypatch.setattr(timeline, "_BATCH_CELLS", 700)
    monkeypatch.setattr(timeline, "_TIMELINE_EVENTS", 60)
    monkeypatch.setattr(reads, "POPULAR", 10)
    users = random_users(seed, 3, 30, (3, 7), (1, 16))
    assert_follows_reference(users, slice(1, None, 2), memory_size=11, window=6, popular=10)


def test_a_lone_event_with_no_past_reads_nothing_from_memory():
    assert_follows_reference([[np.array([3])], [np.array([1, 2])] * 3], slice(1))


def test_many_sessions_of_one_user():
    assert_follows_reference(random_users(0, 1, 30, (70, 71), (2, 4)), slice(-1, None))


def test_later_events_change_nothing_before_them():
    users = random_users(1, sessions=(3, 4), lengths=(9, 10))
    log = log_of(users, 40)
    model, sessions = random_model(log), log.sessions("agent")
    before = list(read_sessions(Trace(model, log), sessions).values())
    for user in users:
        user[1][5:], user[2][:] = (user[1][5:] + 1) % 40, 0
    after = read_sessions(Trace(model, log_of(users, 40)), sessions).values()
    early = torch.arange(len(before[0])) % 9 < 5
    for old, new in zip(before, after, strict=True):
        torch.testing.assert_close(old[early], new[early])
        assert not torch.allclose(old[~early], new[~early])
