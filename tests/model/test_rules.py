import numpy as np
import pytest
from scipy.sparse import csr_array

from hgru_gym.model import rules
from hgru_gym.model.rules import count_rules, keep_strongest
from tests.baselines.slow_baselines import listed, successors
from tests.baselines.small_logs import random_log


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("weights", [[1], [1, 0.5, 0.25], [0, 2], [1] * 30])
@pytest.mark.parametrize("chunk", [10, 10**6])
def test_counts_match_a_plain_loop(seed, weights, chunk, monkeypatch):
    monkeypatch.setattr(rules, "_CHUNK_ENTRIES", chunk)
    log = random_log(seed)
    sessions = log.sessions("environment")
    sequences = listed(log, sessions).values()
    expected = [successors(sequences, [item], weights, log.n_items) for item in range(log.n_items)]
    counts = count_rules(log, sessions, weights)
    np.testing.assert_array_equal(counts.toarray(), expected)
    assert counts.dtype == np.float32 and counts.indices.dtype == np.int32
    assert counts.has_canonical_format and counts.data.all()


def test_no_sessions_give_no_rules():
    counts = count_rules(random_log(0), np.zeros(0, int), [1.0])
    assert counts.shape == (40, 40) and counts.nnz == 0


@pytest.mark.parametrize("k", [0, 1, 3, 50])
def test_keep_strongest_gives_ties_to_the_lower_item(k):
    dense = np.random.default_rng(k).choice(np.float32([0, 0, 1, 2, 3]), (30, 12))
    expected = dense.copy()
    np.put_along_axis(expected, np.argsort(-dense, axis=1, kind="stable")[:, k:], 0, axis=1)
    unsorted = csr_array(dense[:, ::-1])
    unsorted = csr_array((unsorted.data, 11 - unsorted.indices, unsorted.indptr), dense.shape)
    for matrix in (csr_array(dense), unsorted):
        np.testing.assert_array_equal(keep_strongest(matrix, k).toarray(), expected)
        np.testing.assert_array_equal(matrix.toarray(), dense)
