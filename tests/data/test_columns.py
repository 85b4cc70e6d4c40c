import sys

import pandas as pd
import pytest

from hgru_gym.runs import Run
from lightning_modules.commands import prepare as command
from tests.data.shorthands import notices, read, refusal, shop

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
    assert all(f"--data.{flag}" in message for flag in POSITIONS)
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
