import numpy as np
import pandas as pd
import polars as pl
import pytest

from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError
from tests.data.shorthands import UNFILTERED

LOG = pl.DataFrame(
    {"user": "u", "Ref": ["7", "7", "8", "9"], "time": range(4), "session": 1}
).with_columns(paid=pl.Series([1, None, None, None]))
ITEMS = {"id": [8, 7, 5], "title": [None, "Café, 7", "x"], "genre": [2, 1, 1], "price": [0.5, 4, 9]}


def details(items):
    settings = DataSettings(**UNFILTERED, item_column="Ref", value_column="paid")
    return prepare(LOG, settings, items)[0]


@pytest.mark.parametrize(
    "items",
    [
        pl.DataFrame(ITEMS),
        pd.DataFrame(ITEMS).astype({"id": float}),
        'item,name,category,value\n8,,2,0.5\n7,"Café, 7",1,4\n',
        "Stock\n\nRef;Name;Category;Unit Price\n8.0;NA;2;0,50 €\n 7 ;Café, 7;1;4 €\n;;;\n",
        'sku,name,category,paid\n7,"Café,\n7",1,4\n8,,2,.5\n7,,1,4.0\n',
    ],
)
def test_a_catalogue_in_any_form(items, tmp_path):
    if isinstance(items, str):
        (tmp_path / "items.csv").write_text(items, "utf-8")
        items = tmp_path / "items.csv"
    log = details(items)
    assert [log.label(item) for item in range(3)] == ["7 (Café, 7)", "8", "9"]
    assert log.item_categories == ["1", "2", ""]
    assert log.item_values.dtype == log.event_values.dtype == np.float32
    np.testing.assert_equal(log.item_values, [4, 0.5, np.nan])
    np.testing.assert_equal(log.event_values, [1, 4, 0.5, np.nan])


def test_what_a_catalogue_lacks_stays_none():
    log = details(pl.DataFrame(ITEMS)["id", "genre"])
    assert log.item_names is log.item_values is None
    assert log.label(0) == "7"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("item,name\n7,a\n7,b\n", "'7' has both the name 'a' and 'b'"),
        ("item,price\n7,1\n7,2\n", "'7' has both the value '1.0' and '2.0'"),
        ("item,name\n007,a\n", "none of the log's items.*'007'.*'7'"),
        ("item,colour\n7,red\n", "'colour': it needs a header"),
        ("7,a\n8,b\n", "it needs a header"),
        ("item,price\n7,free\n", "'free' is no number"),
        ("item,name\n7,a,b\n", "more fields than the header"),
        ("item,name\n", "no items"),
        ("", "no items"),
    ],
)
def test_a_bad_catalogue_is_refused(text, cause, tmp_path):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(InputError, match=rf"catalogue \(--items\).*{cause}"):
        details(tmp_path / "items.csv")
