"""Nested records, lists, partitions and Delta tables give the events of the flat table."""

import json
import shutil
import sys

import pandas as pd
import polars as pl
import pytest

from tests.data.shorthands import read, refusal, shop, unfiltered

LOG = shop().drop("session")
EVENTS = LOG.rows()
TYPED = LOG.with_columns(event_type=pl.Series(["view", "add to cart", "view"] * 40))
NESTED = [
    {"userId": user, "timestamp": time, "properties": {"product_id": item, "tags": tags}}
    for (user, item, time), tags in zip(EVENTS, [1, {"a": 1}, [], None] * 30, strict=True)
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, NESTED)),
        json.dumps(NESTED, indent=1),
        json.dumps(LOG.to_dicts()),
        json.dumps({"events": LOG.to_dicts()}, indent=1),
    ],
    ids=["nested lines", "nested array", "array", "array in an object"],
)
def test_json(text, tmp_path):
    (tmp_path / "log.json").write_text(text)
    assert read(tmp_path / "log.json") == EVENTS


def test_a_flag_takes_a_dotted_name_and_no_object(tmp_path):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, NESTED)))
    assert read(tmp_path / "log.jsonl", item_column="properties.product_id") == EVENTS
    assert "'properties.product_id'" in refusal(tmp_path / "log.jsonl", item_column="properties")


@pytest.mark.parametrize("text", ['{{"product_id": "{}"}}', '["{}", "7"]', "[{}, 7]"])
def test_an_object_written_as_text_is_no_id(text):
    log = LOG.with_columns(item=pl.Series([text.format(item) for item in LOG["item"]]))
    assert "is an object or a list" in refusal(log)


def test_lists_become_rows(tmp_path):
    by_user = LOG.group_by("user", maintain_order=True)
    expected = LOG.sort("user", maintain_order=True).rows()
    by_user.all().write_parquet(tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet") == expected
    assert read(pd.DataFrame(by_user.all().to_dict(as_series=False))) == expected
    assert read(by_user.agg(events=pl.struct("item", "time"))) == expected
    baskets = by_user.agg("item", pl.first("time"))
    assert read(baskets) == baskets.explode("item", empty_as_null=True).rows()
    assert "Cannot read" in refusal(by_user.agg("item", pl.col("time").head(3)))


def test_double_colons(tmp_path):
    (tmp_path / "a.dat").write_text("".join(f"{u}::{i}::5::{t}\n" for u, i, t in EVENTS))
    assert read(tmp_path / "a.dat") == EVENTS
    (tmp_path / "b.dat").write_text(
        LOG.select(pl.all(), x=pl.lit("a b")).write_csv().replace(",", "::")
    )
    assert read(tmp_path / "b.dat") == EVENTS
    (tmp_path / "c.dat").write_text("".join(f"{t}::a, b::{i}::{u}\n" for u, i, t in EVENTS))
    assert read(tmp_path / "c.dat", user_column=3, item_column=2, time_column=0) == EVENTS


def test_a_last_column_may_hold_a_list_of_features(tmp_path):
    lines = [f"{user},{item},{time},0,0.1,0.2,0.3\n" for user, item, time in EVENTS]
    (tmp_path / "log.csv").write_text("user,item,time,label,features\n" + "".join(lines))
    assert read(tmp_path / "log.csv") == EVENTS


def test_surplus_fields_that_may_move_a_column_are_refused(tmp_path):
    lines = [f"{user},{time},5,50,{item},1\n" for user, item, time in EVENTS]
    (tmp_path / "log.csv").write_text("user,time,price,item,rank\n" + "".join(lines))
    assert "Line 2 " in refusal(tmp_path / "log.csv")


def typed_events(source):
    log, _ = unfiltered(source)
    return sorted(
        zip(log.times // 10**6, (log.type_names[x] for x in log.event_types), strict=True)
    )


@pytest.mark.parametrize("kind", ["parquet", "csv", "zip", "delta"])
def test_partitions_are_columns(kind, tmp_path):
    folder = tmp_path / "log"
    if kind == "delta":
        TYPED.write_delta(folder, delta_write_options={"partition_by": ["event_type"]})
    else:
        for (name,), part in TYPED.partition_by(
            "event_type", include_key=False, as_dict=True
        ).items():
            leaf = folder / f"event_type={name.replace(' ', '%20')}"
            leaf.mkdir(parents=True)
            part.write_csv(leaf / "0.csv") if kind == "csv" else part.write_parquet(
                leaf / "0.parquet"
            )
    source = shutil.make_archive(folder, "zip", folder) if kind == "zip" else folder
    assert typed_events(source) == TYPED["time", "event_type"].rows()


def test_one_event_under_two_types_is_no_overlap(tmp_path):
    for name in ("view", "cart"):
        (tmp_path / f"event_type={name}").mkdir()
        LOG.write_csv(tmp_path / f"event_type={name}" / "0.csv")
    assert len(read(tmp_path)) == 240


def test_a_delta_table_is_read_at_its_last_version_in_the_order_written(tmp_path):
    from deltalake import DeltaTable

    days = LOG.with_columns(pl.col("time") // 86_400 * 86_400)
    days[:50].with_columns(item=pl.lit("old")).write_delta(tmp_path)
    for number, part in enumerate(days.iter_slices(22)):
        part.write_delta(tmp_path, mode="append" if number else "overwrite")
    assert read(tmp_path) == days.rows()
    DeltaTable(tmp_path).delete()
    assert "empty" in refusal(tmp_path)


def test_a_delta_table_with_a_v2_checkpoint(tmp_path):
    """Only the checkpoint's sidecar lists the first files, as their commits were cleaned up."""
    from deltalake import DeltaTable, TableFeatures

    for part in LOG[:90].iter_slices(30):
        part.write_delta(tmp_path, mode="append")
    table, folder = DeltaTable(tmp_path), tmp_path / "_delta_log"
    table.alter.add_feature(TableFeatures.V2Checkpoint, allow_protocol_versions_increase=True)
    commits = sorted(folder.glob("*.json"))
    actions = [json.loads(line) for file in commits for line in file.read_text().splitlines()]
    table.create_checkpoint()
    (folder / "_sidecars").mkdir()
    [classic] = folder.glob("*.checkpoint*.parquet")
    sidecar = classic.rename(folder / "_sidecars" / "files.parquet")
    latest = {kind: body for action in actions for kind, body in action.items()}
    checkpoint = [
        {"checkpointMetadata": {"version": 3}},
        {"protocol": latest["protocol"]},
        {"metaData": latest["metaData"]},
        {
            "sidecar": {
                "path": sidecar.name,
                "sizeInBytes": sidecar.stat().st_size,
                "modificationTime": 0,
            }
        },
    ]
    name = f"{3:020}.checkpoint.80a083e8-7026-4e79-81be-64bd76c43a11.json"
    (folder / name).write_text("\n".join(map(json.dumps, checkpoint)))
    for file in [*commits[:-1], folder / "_last_checkpoint"]:
        file.unlink()
    LOG[90:].write_parquet(tmp_path / "last.parquet")
    size = (tmp_path / "last.parquet").stat().st_size
    add = latest["add"] | {"path": "last.parquet", "size": size, "stats": None}
    (folder / f"{4:020}.json").write_text(json.dumps({"add": add}))
    assert read(tmp_path) == EVENTS


def test_a_delta_table_names_the_extra_that_it_needs(tmp_path, monkeypatch):
    (tmp_path / "_delta_log").mkdir()
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "hgru-gym[delta]" in refusal(tmp_path)
