"""The same log, however it is saved, gives the same events; a broken one is refused."""

import bz2
import gzip
import json
import lzma
import zipfile
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from xopen import xopen

from hgru_gym.data.reading import files
from tests.data.shorthands import notices, read, refusal, sessions_of, unfiltered

EVENTS = [
    ("17850", "café", 1_700_000_000),
    ("17850", "007", 1_700_000_060),
    ("9", "7", 1_700_000_000),
    ("9", str(2**53 + 1), 1_700_003_600),
]
HEADER = ["user", "item", "time"]
CSV = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *EVENTS])
HEAD, BODY = CSV.split("\n", 1)
FRAME = pl.DataFrame(EVENTS, HEADER, orient="row")


@pytest.fixture
def write(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


TEXTS = {
    "clean": CSV,
    **{f"separator {mark!r}": CSV.replace(",", mark) for mark in ["\t", ";", "|", " ", ", "]},
    **{f"line end {end!r}": CSV.replace("\n", end) for end in ["\r\n", "\r", "\n\n", ",\n"]},
    **{name: CSV.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"]},
    "no final line end": CSV.rstrip(),
    "blank rows": f"\n{HEAD}\n,,\n  \n{BODY},,\n",
    "title": f'Export of "user" data, by item\n\n{CSV}',
    "separator line": "sep=;\n" + CSV.replace(",", ";"),
    "other names": f"Customer ID,PRODUCT_ID,eventTime\n{BODY}",
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CSV.split()),
    "other columns": "".join(f'"a,\nb",{line}\n' for line in CSV.split()).replace(
        '"a,\nb"', "x", 1
    ),
    "decimal commas": CSV.replace(",", ";").replace("17850", "17850,0"),
    "whole floats": CSV.replace("17850", "17850.0"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_variants(name, write):
    path = write(TEXTS[name])
    assert read(path) == EVENTS
    assert "Dropped" not in notices(path)


@pytest.mark.parametrize(("suffix", "module"), [("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed(suffix, module, write):
    assert read(write(module.compress(CSV.encode("utf-16")), f"log.csv.{suffix}")) == EVENTS


def test_compressed_json_lines(tmp_path):
    with xopen(tmp_path / "log.jsonl.zst", "wb", threads=0) as file:
        file.write(FRAME.write_ndjson().encode())
    assert read(tmp_path / "log.jsonl.zst") == EVENTS


@pytest.mark.parametrize(
    ("suffix", "writer"),
    [("csv", "csv"), ("parquet", "parquet"), ("jsonl", "ndjson"), ("xlsx", "excel")],
)
def test_typed_files_with_glob_characters_in_their_names(suffix, writer, tmp_path):
    typed = FRAME.with_columns(pl.col("user").cast(pl.Float64), pl.from_epoch("time"))
    getattr(typed, f"write_{writer}")(tmp_path / f"log [1].{suffix}")
    assert read(str(tmp_path / f"log [1].{suffix}")) == EVENTS


def test_json_numbers_stay_exact(write):
    ids = [2**53, 2**53 + 1, 2**70, "007", 7]
    lines = [json.dumps({"user": id, "item": 1, "time": 1.7e9}) for id in ids]
    assert [user for user, *_ in read(write("\n".join(lines), "log.jsonl"))] == list(map(str, ids))


def test_workbook_with_a_title_notes_and_two_sheets(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as workbook:
        workbook.add_worksheet().write_row(0, 0, ["Notes", "on the export"])
        workbook.add_worksheet()
        for events in (EVENTS[:2], EVENTS[2:]):
            sheet = workbook.add_worksheet()
            for number, row in enumerate([["Sales"], [], HEADER, [], *events]):
                sheet.write_row(number, 1, row)
    assert read(tmp_path / "log.xlsx") == EVENTS
    assert "sheets without the log's columns: 2" in notices(tmp_path / "log.xlsx")


def test_frames():
    assert read(FRAME) == read(FRAME.lazy()) == EVENTS
    assert read(FRAME.cast({"item": pl.Categorical, "user": pl.Int32})) == EVENTS
    mixed = pd.DataFrame(
        {
            "User": [17850.0, 17850.0, 9.0, 9.0, None],
            "Item": ["café", "007", 7, 2**53 + 1, "x"],
            "Time": [datetime.fromtimestamp(time, UTC) for *_, time in EVENTS] + [None],
            0: [object()] * 5,
        }
    )
    assert read(mixed) == EVENTS


def test_folder_of_parts_in_natural_order(write, tmp_path):
    write(FRAME[:1].write_csv(), "parts/part-2.csv")
    write(FRAME[1:2].select(HEADER[::-1]).write_csv(separator=";"), "parts/part-9.csv")
    FRAME[2:].write_parquet(tmp_path / "parts/part-10.parquet")
    for name, content in [("_SUCCESS", "x"), (".crc", "x"), ("README.md", "x"), ("part-11", "")]:
        write(content, f"parts/{name}")
    assert read(tmp_path / "parts") == EVENTS
    write("a,b\n1,2\n", "parts/part-12.csv")
    assert "part-12.csv" in refusal(tmp_path / "parts")


def test_a_row_with_too_many_fields_is_named_by_its_part_and_line(write, tmp_path):
    write(CSV, "parts/1.csv")
    write(f"Title\n{HEAD}\n1,a,1700000001\n\n1,a,1700000002,x\n", "parts/2.csv")
    assert "Line 5 of 2.csv" in refusal(tmp_path / "parts")


def test_parts_that_disagree_are_refused(tmp_path):
    FRAME.write_parquet(tmp_path / "1.parquet")
    FRAME.with_columns(pl.from_epoch("time")).write_parquet(tmp_path / "2.parquet")
    assert "Cannot read the time" in refusal(tmp_path)
    FRAME.with_columns(session=1).write_parquet(tmp_path / "2.parquet")
    assert "session column" in refusal(tmp_path)


def test_zip_of_parts(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.writestr("log/1.csv", FRAME[:1].write_csv())
        archive.writestr("log/2.csv", FRAME[1:].write_csv())
    assert read(tmp_path / "log.zip") == EVENTS


def test_windows_text_whose_first_accent_comes_late(write):
    path = write((f"{HEAD}\n" + "1,a,1700000000\n" * 20_000 + BODY).encode("cp1252"))
    assert read(path)[-4:] == EVENTS
    assert "--data.encoding" in notices(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_whose_first_accent_straddles_two_blocks(encoding, write, monkeypatch):
    text = f"{HEAD}\n" + " " * 231 + BODY
    assert text.index("é") == 255
    monkeypatch.setattr(files, "BLOCK_BYTES", 256)
    assert read(write(text.encode(encoding))) == EVENTS


def test_named_encoding(write):
    path = write(CSV.replace("café", "кофе").encode("cp1251"))
    assert read(path, encoding="cp1251")[0][1] == "кофе"


def test_named_columns(write):
    path = write(f"Who,what,when\n{BODY}")
    assert read(path, user_column="who", item_column="what", time_column="when") == EVENTS
    assert "'visit'" in refusal(write(CSV), session_column="visit")


def test_a_choice_between_columns_gets_a_notice():
    log = FRAME.with_columns(product_id=pl.lit("p"))
    assert "--data.item_column" in notices(log)
    assert {item for _, item, _ in read(log, item_column="product_id")} == {"p"}


def test_incomplete_rows_are_counted(write):
    path = write(CSV + ",a,1700000000\nNA,b,1700000000\n1,,1700000000\n1,c,\n")
    _, counts = unfiltered(path)
    assert [(step["step"], step["dropped_events"]) for step in counts["steps"][:4]] == [
        ("rows read", 0),
        ("drop rows with no item", 1),
        ("drop rows with no time", 1),
        ("drop rows with no user, or a guest's id, and no session or device of their own", 2),
    ]
    assert "Dropped rows with no item: 1 of 8 rows." in counts["notices"]
    assert ("NA", "b", 1_700_000_000) in read(path, missing_values=())


def test_an_empty_session_column_is_no_session_column():
    assert sessions_of(FRAME.with_columns(session=None)) == sessions_of(FRAME)


def test_event_types():
    log = FRAME.with_columns(action=pl.Series(["view", "buy", None, "view"]), kind=pl.lit(2))
    assert read(log, event_types=("view",)) == [EVENTS[0], EVENTS[3]]
    assert read(log, event_types=(2,), event_column="kind") == EVENTS
    assert "['buy', 'view']" in refusal(log, event_types=("click",))
    assert "--data.event_column" in refusal(FRAME, event_types=("view",))


def test_stray_quotes(write):
    path = write(CSV + '1,"Heroes,1700000000\n1,b,1700000000\n1,12",1700000000\n')
    assert "--data.quoted false" in refusal(path)
    assert [item for _, item, _ in read(path, quoted=False)[4:]] == ['"Heroes', "b", '12"']


@pytest.mark.parametrize("item", ["the\u0301", "\uff17", "7.0", "1,000", "12e3"])
def test_ids_are_kept_as_written(item):
    log = pl.DataFrame({"user": "u", "item": ["café", "7", "1000", item], "time": 1_700_000_000})
    assert read(log)[-1][1] == item


def test_two_encodings_of_one_accent_are_one_id():
    log = pl.DataFrame({"user": "u", "item": ["cafe\u0301", "café"], "time": 1_700_000_000})
    assert [item for _, item, _ in read(log)] == ["café", "café"]


def test_ids_that_a_spreadsheet_rounded_are_refused():
    items = pl.Series(["1.23457E+11", "1.23457E+11", "5.01E+12", "7"])
    assert "rounded by a spreadsheet" in refusal(FRAME.with_columns(item=items))


def test_floats_too_large_to_be_ids_are_refused():
    assert "too large" in refusal(FRAME.with_columns(user=pl.lit(2.0**53)))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("log.csv", "", "empty"),
        ("log.csv", "\n \n", "empty"),
        ("log.csv", f"{HEAD}\n", "empty"),
        ("log.csv", BODY, "add a header row"),
        ("log.csv", "user,time\n1,2\n", "--data.item_column"),
        ("log.csv", f"{HEAD}\n,a,1\n", "only rows with no user"),
        ("log.csv", "time,user,item\n1,u,a\n2,u,Hello, world\n", "Line 3 "),
        ("log.csv", CSV + '1,"a,1700000000\n', "--data.quoted"),
        ("log.csv", bytes(range(256)) * 9, "--data.encoding"),
        ("log.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-20], "Cannot read"),
        ("log.parquet", CSV, "Cannot read"),
        ("log.xlsx", CSV, "Cannot read"),
        ("log.zip", CSV, "Cannot read"),
        ("log.tar.gz", CSV, "unpack it"),
        ("log.json", "[1]", "JSON Lines"),
        ("log.jsonl", '{}\n{"user": 1, "it', "line 2 "),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_broken_files_are_refused(name, content, expected, write):
    assert expected in refusal(write(content, name))


def test_other_bad_sources_are_refused(tmp_path):
    assert "no file" in refusal(tmp_path / "absent.csv")
    assert "empty" in refusal(tmp_path)
    assert "empty" in refusal(FRAME.clear())
    assert "not a list" in refusal(EVENTS)
