import sys

import pandas as pd
import polars as pl
import pytest

from hgru_gym.runs import Run
from lightning_modules.cli import prepare as command
from tests.data.shorthands import notices, read, refusal, sessions_of, shop, spelled

LOG = shop().drop("session")
POSITIONS = {"user_column": 0, "item_column": 1, "time_column": 2}


@pytest.mark.parametrize(
    "names", [("personId", "sku_id", "action_time"), ("buyer_id", "brand_id", "visit_datetime")]
)
def test_usual_names(names):
    assert read(LOG.rename(dict(zip(LOG.columns, names, strict=True)))) == LOG.rows()


def test_a_refusal_names_every_missing_role_and_shows_the_positions(tmp_path):
    LOG.write_csv(tmp_path / "log.csv", include_header=False)
    message = refusal(tmp_path / "log.csv")
    assert "--data.user_column and --data.item_column" in message
    assert "0: '101', 1: '500', 2: '1704272875'" in message


@pytest.mark.parametrize("separator", [",", "\t", " "])
@pytest.mark.parametrize("top", ["", "who,what,when\n", "0,1,2\n", "Export\n\nuser,item,ts\n"])
def test_columns_by_position(top, separator, tmp_path):
    log = LOG.with_columns(user=1, item=0)  # values that could pass for the names
    text = top + log.write_csv(include_header=False)
    (tmp_path / "log.csv").write_text(text.replace(",", separator))
    assert read(tmp_path / "log.csv", **POSITIONS) == read(log)


def test_an_odd_first_row_is_not_taken_for_a_header(tmp_path):
    (tmp_path / "log.csv").write_text('1,5,"a\nb",1700000000\n1,6,c,1700000001\n')
    assert len(read(tmp_path / "log.csv", **POSITIONS | {"time_column": 3})) == 2
    (tmp_path / "log.csv").write_text("1,5,null\n1,6,1700000001\n")
    assert "no time: 1 of 2 rows" in notices(tmp_path / "log.csv", **POSITIONS)


def test_positions_on_the_command_line(tmp_path):
    LOG.write_csv(tmp_path / "log.csv", include_header=False)
    flags = [f"--data.{flag}={value}" for flag, value in POSITIONS.items()]
    flags += ["--data.min_item_events=1", "--data.min_user_sessions=1", f"--out={tmp_path}/run"]
    command.main("prepare", [str(tmp_path / "log.csv"), *flags])
    assert Run(tmp_path / "run").read_json("data.json")["steps"][0]["events"] == len(LOG)


@pytest.mark.parametrize("dtype", ["object", "string[python]", "category"])
def test_pandas_without_pyarrow(dtype, monkeypatch):
    frame = pd.DataFrame(LOG.to_dict(as_series=False)).astype({"user": "Int64", "item": dtype})
    frame["time"] = pd.to_datetime(frame["time"], unit="s", utc=True).dt.tz_convert("Asia/Tokyo")
    for name, module in list(sys.modules.items()):
        if name.startswith("polars") and "_PYARROW_AVAILABLE" in vars(module):
            monkeypatch.setattr(module, "_PYARROW_AVAILABLE", False)
    assert read(frame) == LOG.rows()


@pytest.mark.parametrize(
    "names",
    [
        ("customer_id", "product_id", "transaction_dt"),
        ("customer_id", "click_article_id", "impression_time"),
        ("Customer Email", "Lineitem sku", "Zeitpunkt"),
        ("reviewerID", "asin", "unixReviewTime"),
        ("student_id", "itemId", "when"),
        ("user_id", "business_id", "t"),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("time", [pl.col("time"), spelled("%FT%T")], ids=["epoch", "text"])
def test_ids_are_found_by_their_words_and_times_by_their_values(names, time, tmp_path):
    decoys = {
        "review_id": pl.int_range(pl.len()) + 1_600_000_000,
        "signup_time": pl.col("user").cast(int) + 1_600_000_000,
        "watch_time": pl.col("time") % 977,
        "is_new_user": pl.col("time") % 2,
        "refunded_at": pl.when(pl.col("time") % 5 == 0).then(pl.col("time") + 5000),
    }
    log = LOG.select(**decoys, **dict(zip(names, ("user", "item", time), strict=True)))
    log.write_csv(tmp_path / "log.csv")
    assert read(tmp_path / "log.csv") == LOG.rows()
    assert f"The time is read from column {names[2]!r}" in notices(log)


def test_an_order_export(tmp_path):
    is_first = pl.col("session").is_first_distinct()
    log = shop().with_columns(pl.min("time").over("session"))
    columns = {
        "Name": "session",
        "Email": "user",
        "Paid at": pl.when(is_first).then(spelled("%F %T +0000")),
        "Created at": spelled("%F %T +0000"),
        "Lineitem quantity": 1,
        "Lineitem name": pl.format("Thing {}", "item"),
        "Lineitem sku": "item",
        "Id": pl.when(is_first).then(pl.int_range(pl.len())),
    }
    log.select(**columns).write_csv(tmp_path / "orders.csv")
    assert read(tmp_path / "orders.csv") == log.drop("session").rows()


@pytest.mark.parametrize(
    "others",
    [{"category_id": pl.col("item").cast(int) % 3}, {"a_id": "user", "b_id": pl.col("time") % 7}],
    ids=["describes the item", "two that fit"],
)
def test_a_doubtful_id_is_not_taken_for_the_user(others):
    assert "No user column" in refusal(LOG.select("item", "time", **others))


def test_a_date_and_a_clock_with_no_usual_names():
    assert read(LOG.select("user", "item", tag=spelled("%F"), uhr=spelled("%T"))) == LOG.rows()
    assert read(LOG.select("user", "item", tag=spelled("%F"), time=spelled("%T"))) == LOG.rows()


def test_an_order_id_that_few_rows_have_is_no_session():
    log = LOG.with_columns(order_id=pl.when(pl.col("time") % 5 == 0).then("time"))
    assert sessions_of(log) == sessions_of(LOG)


def test_a_name_with_more_words_beats_a_last_resort():
    columns = {"device_id": 1, "brand_id": 2, "product_name": 3, "time": "time"}
    assert read(LOG.select(**columns, app_user_id="user", click_article_id="item")) == LOG.rows()
