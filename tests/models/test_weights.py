import numpy as np
import pytest
import torch

from hgru_gym import HGRU4REC, InputError
from hgru_gym.models.settings import ModelSettings
from hgru_gym.models.weights import transfer_weights
from tests.backbones import Decay, Lstm, Transformer


class Columns(Decay):
    """Also has a table with a column for each item."""

    def __init__(self, n_items):
        super().__init__(n_items)
        self.inputs = torch.nn.Linear(n_items, 12)

    def step(self, items, state, user):
        return state / 2 + self.inputs.weight.T[items]


class Forgetful(Columns):
    def item_tables(self):
        return {"output_embeddings": 0, "output_bias": 0}


def built(cls, n_items, seed):
    return cls.build(n_items, ModelSettings(hidden_size=12), seed)


def test_item_tables_are_found_by_size_even_if_the_catalogue_is_as_large_as_a_state():
    assert built(Lstm, 12, 0).item_tables() == dict.fromkeys(
        ["inputs.weight", "outputs.weight", "outputs.bias"], 0
    )
    assert built(Columns, 12, 0).item_tables()["inputs.weight"] == 1


@pytest.mark.parametrize("cls", [HGRU4REC, Transformer, Lstm, Columns])
@pytest.mark.parametrize(
    "source_items", [[4, 3, 2, 1, 0], [0, 1, 2, 3, -1], [3, -1], [-1, *range(5)]]
)
def test_items_take_their_source_rows_or_else_the_mean(cls, source_items):
    source, target = built(cls, 5, 0), built(cls, len(source_items), 1)
    transfer_weights(source, target, np.array(source_items))
    rows = torch.cat([source.output_embeddings, source.output_embeddings.mean(0, keepdim=True)])
    torch.testing.assert_close(target.output_embeddings, rows[source_items])


@pytest.mark.parametrize("cls", [HGRU4REC, Lstm])
def test_in_a_warm_start_new_items_keep_their_initial_rows(cls):
    source, target = built(cls, 5, 0), built(cls, 8, 1)
    expected = torch.cat([source.output_embeddings, target.output_embeddings[5:]])
    transfer_weights(source, target)
    assert target.output_embeddings.equal(expected)


@pytest.mark.parametrize("n_items", [5, 6])
def test_an_item_table_that_is_not_declared_is_refused(n_items):
    source_items = np.arange(n_items)[::-1] % 5
    with pytest.raises(InputError, match="item table"):
        transfer_weights(built(Forgetful, 5, 0), built(Forgetful, n_items, 1), source_items)
