import numpy as np
import pytest
from scipy.sparse import csr_array

from hgru_gym._support.sparse import keep_top_k
from hgru_gym.models.rules import RuleTables
from tests.support import log_of, random_users


@pytest.mark.parametrize("seed", range(3))
def test_rule_tables_match_a_plain_loop(seed):
    log = log_of(random_users(seed, users=60), 40)
    sessions, counts = log.sessions("environment"), np.zeros((40, 40))
    for items in map(log.session_items, sessions):
        for position, item in enumerate(items):
            for distance, later in enumerate(items[position + 1 : position + 6], 1):
                counts[item, later] += 1 / distance**2
    tables = RuleTables.of(log, sessions)
    for (items, found), plain in ((tables[:2], counts), (tables[2:], counts.T)):
        plain = plain.astype(np.float32)
        assert np.count_nonzero(plain, axis=1).max() > 20
        np.put_along_axis(plain, np.argsort(-plain, axis=1, kind="stable")[:, 20:], 0, axis=1)
        dense = np.zeros_like(plain)
        np.add.at(dense, (np.arange(40)[:, None], items.numpy()), found.numpy())
        np.testing.assert_array_equal(dense, plain)


def test_no_sessions_give_no_rules():
    tables = RuleTables.of(log_of(random_users(0), 40), np.zeros(0, int))
    assert all(table.shape == (40, 20) and not table.any() for table in tables)


@pytest.mark.parametrize("k", [0, 1, 3, 50])
def test_keep_top_k_gives_ties_to_the_lower_item(k):
    dense = np.random.default_rng(k).choice(np.float32([0, 0, 1, 2, 3]), (30, 12))
    expected = dense.copy()
    np.put_along_axis(expected, np.argsort(-dense, axis=1, kind="stable")[:, k:], 0, axis=1)
    unsorted = csr_array(dense[:, ::-1])
    unsorted = csr_array((unsorted.data, 11 - unsorted.indices, unsorted.indptr), dense.shape)
    for matrix in (csr_array(dense), unsorted):
        np.testing.assert_array_equal(keep_top_k(matrix, k).toarray(), expected)
        np.testing.assert_array_equal(matrix.toarray(), dense)
