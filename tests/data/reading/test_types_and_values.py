import numpy as np
import pandas as pd
import polars as pl
import pytest

from hgru_gym.runs.run import log_digest
from tests.data.shorthands import refusal, shop, unfiltered

NAN = float("nan")


def priced(values):
    rows = range(len(values))
    return pl.DataFrame({"user": "u", "item": "a", "time": rows, "session": 1, "price": values})


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (["1.5", " 2 ", "", "NA", None, "-3", "+4", ".5"], [1.5, 2, NAN, NAN, NAN, -3, 4, 0.5]),
        (["1,5", "1.234,50 €", "1.234", "\u22122,0\xa0€"], [1.5, 1234.5, 1234, -2]),
        (["$1,234.50", "1,234", "-$3", "$-4", "($5)", "6-"], [1234.5, 1234, -3, -4, -5, -6]),
        (["1\u202f234,5 zł", "12 345"], [1234.5, 12345]),
        (["CHF 1\u2019234.5", "2 CHF", "1.5E+3"], [1234.5, 2, 1500]),
        (["₹1,23,456", "1,234"], [123456, 1234]),
        (["0,125", "1,250"], [0.125, 1.25]),
        ([1.125, None, NAN], [1.125, NAN, NAN]),
        ([None, None], [NAN, NAN]),
    ],
)
def test_values_as_people_write_them(written, values):
    log, _ = unfiltered(priced(written), value_column="price")
    assert log.event_values.dtype == np.float32
    np.testing.assert_equal(log.event_values, values)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (["1", "1,250"], "'1,250' may set off decimals or thousands"),
        (["1,5", "2.5"], "'1,5' is no number, or has another currency or decimal mark"),
        (["$1", "€2"], "'€2' is no number, or has another currency"),
        ([1.0, 1e39], "too large"),
        *(([text], f"{text!r} is no number") for text in ("5k", "10%", "1-2", "1.2.3", "$", "inf")),
    ],
)
def test_a_doubtful_value_is_refused_by_name(written, cause):
    assert cause in refusal(priced(written), value_column="price")


@pytest.mark.parametrize(("mark", "value"), [("point", 1250), ("comma", 1.25)])
def test_a_flag_settles_a_doubtful_mark(mark, value):
    log, _ = unfiltered(priced(["1,250"]), value_column="price", decimal_mark=mark)
    assert log.event_values.tolist() == [value]


def test_values_are_read_only_from_a_column_that_is_named():
    assert unfiltered(priced([1]))[0].event_values is None
    assert "No value column 'cost'" in refusal(priced([1]), value_column="cost")


def test_a_row_with_no_type_has_the_empty_one():
    log, _ = unfiltered(priced([1, 2, 3]).with_columns(action=pl.Series(["view", None, "buy"])))
    assert [log.type_names[code] for code in log.event_types] == ["view", "", "buy"]


@pytest.mark.parametrize(
    "column",
    [
        pl.format("two\nlines {}", pl.int_range(pl.len())),
        pl.int_range(pl.len()) * (pl.int_range(pl.len()) >= 2000) * 1e20,  # plain at first
        pl.concat_list("item"),
        pl.lit(None),
    ],
)
@pytest.mark.parametrize("split", ["time", "last-session"])
def test_a_column_that_only_has_the_name_of_types_changes_nothing(column, split):
    clean = shop(users=110)
    log, _ = unfiltered(clean.with_columns(type=column), split=split)
    assert log.type_names is log.event_types is log.event_outcomes is None
    assert log_digest(log) == log_digest(unfiltered(clean, split=split)[0])


def test_types_are_found_beside_such_a_column():
    log = shop().with_columns(event=pl.int_range(pl.len()), type=pl.lit("view"))
    assert unfiltered(log)[0].type_names == ["view"]
    assert unfiltered(pd.DataFrame(log.to_dict(as_series=False)))[0].type_names == ["view"]
