"""The layouts of well-known public logs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import polars as pl

from hgru_gym.data.settings import FormatName


@dataclass(frozen=True)
class Format:
    """How a log's layout differs from an ordinary table's.

    Args:
        columns: The name or the position of each role's column.
        signature: A pattern for the first line, by which a file is recognised without `--format`.
        parse_lines: For a file that is no table: turns its lines into one column for each role. A
            line number in the column `malformed` refuses the log.
        convert: Turns the format's own columns into the usual roles. If it leaves a column
            `interaction`, a session keeps only the first event with each item and interaction.
        dropped: What the rows are that `convert` marks in an `unwanted` column.
        keep_anonymous: False if the published counts leave out the rows that have no user.
        max_user_sessions: Users who have more sessions after the filters are dropped.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    signature: str | None = None
    parse_lines: Callable[[pl.LazyFrame], pl.LazyFrame] | None = None
    convert: Callable[[pl.LazyFrame], pl.LazyFrame] = lambda frame: frame
    dropped: str = ""
    keep_anonymous: bool = True
    max_user_sessions: int | None = None


def recognise(first_line: str) -> FormatName | None:
    """Return the format whose signature a file's first line has, if any."""
    for name, layout in FORMATS.items():
        if layout.signature and re.match(layout.signature, first_line):
            return name
    return None


def scan_lines(path: Path) -> pl.LazyFrame:
    """Return each `line` of a UTF-8 file, null if it is blank, and its `number`."""
    lines = pl.scan_lines(path, glob=False, row_index_name="number", row_index_offset=1)
    return lines.with_columns(pl.when(pl.col("line").str.contains(r"\S")).then("line"))


def split_line(separator: str, names: Sequence[str]) -> pl.Expr:
    """Split `line` into columns, with quotes as plain characters. The last takes the rest."""
    fields = pl.col("line").str.splitn(separator, len(names))
    return fields.struct.rename_fields(names).struct.unnest()


def _malformed(needed: str) -> pl.Expr:
    """Return the number of each line that is not blank, and yet has no value in `needed`."""
    return pl.when(pl.col("line").is_not_null(), pl.col(needed).is_null()).then("number")


def _tianchi(frame: pl.LazyFrame) -> pl.LazyFrame:
    # The log gives no year. Any leap year holds every mmdd.
    days = pl.datetime_range(datetime(2000, 1, 1), datetime(2000, 12, 31), eager=True)
    # A day that does not exist gets a position past the end, which raises.
    positions = pl.repeat(len(days), 1232, eager=True)
    positions.scatter(days.dt.strftime("%m%d").cast(int), range(len(days)))
    mmdd = pl.col("time").cast(pl.UInt32)
    return frame.with_columns(time=pl.lit(days).gather(pl.lit(positions).gather(mmdd)))


def _thirty_music(lines: pl.LazyFrame) -> pl.LazyFrame:
    relations = pl.Struct(
        {
            "subjects": pl.List(pl.Struct({"id": pl.String})),
            "objects": pl.List(pl.Struct({"id": pl.String, "playstart": pl.Float64})),
        }
    )
    second_object = pl.col("rest").str.extract(r"\}[ \t]+(\{.*)")
    return (
        lines.with_columns(split_line("\t", ["kind", "session", "start", "rest"]))
        .with_columns(second_object.str.json_decode(relations).struct.unnest())
        .explode("objects")
        .unnest("objects")
        .select(
            "session",
            user=pl.col("subjects").list.first().struct["id"],
            item="id",
            time=pl.col("start").cast(pl.Float64) + pl.col("playstart"),
            malformed=_malformed("subjects"),
        )
    )


def _lastfm(lines: pl.LazyFrame) -> pl.LazyFrame:
    # Many tracks have no id. Doubled bars keep different pairs of names different.
    names = pl.col("artist", "track").str.strip_chars().str.replace_all("|", "||", literal=True)
    return (
        lines.with_columns(
            split_line("\t", ["user", "time", "artist_id", "artist", "track_id", "track"])
        )
        .select(
            "user",
            "time",
            malformed=_malformed("track"),
            item=pl.concat_str(names, separator=" | "),
        )
        .reverse()  # the file is newest first, and so are its tied times
    )


def _online_retail(frame: pl.LazyFrame) -> pl.LazyFrame:
    invoice, stock_code = (pl.col(role).cast(pl.String) for role in ("session", "item"))
    return frame.with_columns(
        unwanted=invoice.str.contains(r"^\s*C") | ~stock_code.str.contains(r"^\s*\d{5}")
    )


def _diginetica(frame: pl.LazyFrame) -> pl.LazyFrame:
    # A session may run past midnight, so all of it is timed from its first date.
    day = pl.col("time").cast(pl.String).str.head(10).str.to_datetime("%Y-%m-%d", time_unit="ms")
    timeframe = pl.col("timeframe").cast(pl.Int64)
    elapsed = pl.duration(milliseconds=timeframe - timeframe.min().over("session"))
    return frame.with_columns(time=day.min().over("session") + elapsed)


def _xing(frame: pl.LazyFrame) -> pl.LazyFrame:
    return frame.cast({"interaction": pl.Int8}).with_columns(unwanted=pl.col("interaction") == 4)


FORMATS: dict[FormatName | None, Format] = {
    None: Format(),
    "tianchi": Format(
        {"time": "time_stamp"},
        "user_id,item_id,cat_id,seller_id,brand_id,time_stamp,",
        convert=_tianchi,
    ),
    "30music": Format(signature=r"event\.session\t", parse_lines=_thirty_music),
    "lastfm": Format(signature=r"user_\d+\t[\d-]+T[\d:]+Z(\t[^\t]*){4}$", parse_lines=_lastfm),
    "online-retail": Format(
        {"user": "CustomerID", "item": "StockCode", "time": "InvoiceDate", "session": "InvoiceNo"},
        convert=_online_retail,
        dropped="cancellations and non-products",
        keep_anonymous=False,
    ),
    "retailrocket": Format({"user": "visitorid", "item": "itemid", "time": "timestamp"}),
    "diginetica": Format(
        {"time": "eventdate", "session": "session_id", "timeframe": "timeframe"},
        "(?i)session_?id;user_?id;item_?id;timeframe;eventdate",
        convert=_diginetica,
    ),
    "movielens": Format(
        {"user": "0", "item": "1", "time": "3"},
        r"([^:]+::[^:]+::[\d.]+::|\d+\t\d+\t[0-5](\.\d)?\t)\d{9,}\s*$",
    ),
    "recbole": Format({"user": "user_id", "item": "item_id", "time": "timestamp"}),
    "xing": Format(
        {"time": "created_at", "interaction": "interaction_type"},
        convert=_xing,
        dropped="deleted recommendations",
        max_user_sessions=199,
    ),
}
