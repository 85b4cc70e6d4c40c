"""Every line of every part is read once, or is counted under a reason."""

import gzip
import random

import polars as pl
import pytest
import xlsxwriter

from tests.data.shorthands import notices, read, refusal, shop, spelled, unfiltered

LOG = shop().drop("session")
EVENTS = LOG.rows()


def titled(path, titles, column=3, default="mug"):
    """The log with a column of titles, written as given."""
    lines = []
    for number, row in enumerate([LOG.columns, *EVENTS]):
        cells = list(map(str, row))
        cells.insert(column, titles.get(number, default))
        lines.append(",".join(cells) + "\n")
    (path / "log.csv").write_text("".join(lines))
    return path / "log.csv"


@pytest.mark.parametrize("column", [0, 2, 3])
@pytest.mark.parametrize(
    "titles",
    [
        {11: '12" plate', 51: '14" plate'},
        {11: '12" plate', 12: '"a, b"', 51: ' "c, d"'},
        {11: '"two\nlines"', 12: '"a, b\n\n1, 2, 3, 4\n""c"""'},
    ],
    ids=str,
)
def test_no_row_hides_behind_a_quote(titles, column, tmp_path):
    assert read(titled(tmp_path, titles, column)) == EVENTS


@pytest.mark.parametrize("column", [0, 2, 3])
@pytest.mark.parametrize(
    "titles",
    [
        {11: '"Heroes'},
        {11: '"Heroes', 51: '12"'},
        {11: '"Heroes', 12: '12"'},
        {11: '"Heroes" (live)'},
        {11: r'"12\" plate"'},
    ],
    ids=str,
)
def test_a_broken_quote_is_refused_by_its_line(titles, column, tmp_path):
    path = titled(tmp_path, titles, column)
    assert "Line 12 " in refusal(path)
    assert read(path, quoted=False) == EVENTS


def test_text_that_a_csv_writer_quoted_reads_as_written(tmp_path):
    generator = random.Random(0)
    texts = ["".join(generator.choices('a1,"\\\n ', k=8)) for _ in EVENTS]
    log = LOG.select("user", before=pl.Series(texts), item="item", time="time")
    log.with_columns(after=pl.Series(texts[::-1])).write_csv(tmp_path / "log.csv")
    assert read(tmp_path / "log.csv") == EVENTS


def test_a_quote_that_leaves_doubt_names_its_line(tmp_path):
    assert "Line 13 " in refusal(titled(tmp_path, {5: '"a\nb"', 11: '"Heroes, live'}))


def test_each_line_is_an_event_or_has_a_reason(tmp_path):
    header, *lines = titled(tmp_path, {3: '"two\nlines"'}).read_text().splitlines(keepends=True)
    lines = ["Export\n", header, *lines[:9], "\n", "\ufeff" + header, header, *lines[9:], "1,,5\n"]
    (tmp_path / "log.csv").write_text("".join(lines), encoding="utf-8")
    _, counts = unfiltered(tmp_path / "log.csv")
    assert counts["skipped"] == {
        "lines above the header": 1,
        "blank rows and repeated headers": 3,
    }
    # The header and the second line of the title are neither rows nor skipped.
    assert counts["steps"][0]["events"] + sum(counts["skipped"].values()) + 2 == len(lines)
    assert read(tmp_path / "log.csv") == EVENTS


def test_events_above_the_header_are_refused(tmp_path):
    (tmp_path / "log.csv").write_text(LOG[:2].write_csv(include_header=False) + LOG.write_csv())
    assert "Line 1 " in refusal(tmp_path / "log.csv")


def test_a_copy_of_a_part_is_read_once(tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(LOG.write_csv().encode()))
    LOG.reverse().write_parquet(tmp_path / "log.parquet")
    assert read(tmp_path) == EVENTS
    assert "copies of another part: 240 of 360" in notices(tmp_path)


@pytest.mark.parametrize("first", [LOG, LOG[:70]], ids=["contained", "overlapping"])
def test_parts_that_share_events_are_refused(first, tmp_path):
    first.write_csv(tmp_path / "a.csv")
    LOG[60:].write_csv(tmp_path / "b.csv")
    assert "'a.csv'" in refusal(tmp_path) and "read twice" in refusal(tmp_path)


def test_repeats_that_fall_in_different_parts_are_kept(tmp_path):
    log = pl.concat([LOG.with_columns(spelled("%F"))] * 2).sample(fraction=1, shuffle=True, seed=0)
    for number, part in enumerate(log.iter_slices(60)):
        part.write_csv(tmp_path / f"{number}.csv")
    assert len(read(tmp_path)) == len(log)


@pytest.mark.parametrize("name", ["license_sales.csv", "_2024.csv", "README-clicks.csv"])
def test_a_part_named_like_a_note_is_read(name, tmp_path):
    LOG[:100].write_csv(tmp_path / "a.csv")
    LOG[100:].write_csv(tmp_path / name)
    (tmp_path / "LICENSE").write_text("MIT")
    (tmp_path / "_schema.csv").write_text("name,kind\nuser,text\n")
    assert sorted(read(tmp_path)) == sorted(EVENTS)
    assert "notes and markers without the log's columns: 2" in notices(tmp_path)


@pytest.mark.parametrize("marker", ["run.json", "study.json", "tuning.json"])
def test_our_own_output_is_no_part(marker, tmp_path):
    LOG.write_csv(tmp_path / "log.csv")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / marker).write_text("{}")
    assert read(tmp_path) == EVENTS
    assert "a run, a study or a tuning: 1" in notices(tmp_path)


def workbook(path, *sheets):
    with xlsxwriter.Workbook(path / "log.xlsx") as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path / "log.xlsx"


@pytest.mark.parametrize(
    "second",
    [[[*LOG.columns, "date"], *([*row, "2024-01-01"] for row in EVENTS[40:])], EVENTS[40:]],
    ids=["another column", "no header"],
)
def test_every_sheet_of_the_log_is_read(second, tmp_path):
    items = [["item", "name"], [500, "mug"]]
    assert read(workbook(tmp_path, [LOG.columns, *EVENTS[:40]], second, items)) == EVENTS


def test_a_sheet_of_events_under_other_names_is_refused(tmp_path):
    path = workbook(tmp_path, [LOG.columns, *EVENTS[:40]], [["who", "item", "when"], *EVENTS[40:]])
    assert "'Sheet2'" in refusal(path)


def test_a_refusal_carries_the_notices_so_far():
    log = LOG.with_columns(pl.when(pl.int_range(pl.len()) < 2).then("user"))
    assert "of their own: 118 of 120" in refusal(log, min_session_events=3)


@pytest.mark.parametrize("title", ["mug", "kahvikuppi ja lautanen", "kaffekopp med fat", "a,b"])
def test_plain_ascii_gets_no_notice(title, tmp_path):
    assert notices(titled(tmp_path, {}, default=f'"{title}"')) == ""
