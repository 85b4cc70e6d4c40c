import numpy as np
import pandas as pd
import polars as pl
import pytest

from hgru_gym.data.catalogue import read_catalogue
from hgru_gym.data.ledger import Ledger
from hgru_gym.data.prepare import prepare
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import InputError
from tests.baselines.small_logs import overlapping_events
from tests.data.shorthands import UNFILTERED
from tests.data.small_catalogue import catalogue_frame

LOG = pl.DataFrame(
    {"user": "u", "Ref": ["7", "7", "8", "9"], "time": range(4), "session": 1}
).with_columns(paid=pl.Series([1, None, None, None]))
ITEMS = {"id": [8, 7, 5], "title": [None, "Café, 7", "x"], "genre": [2, 1, 1], "price": [0.5, 4, 9]}


def details(items):
    settings = DataSettings(**UNFILTERED, item_column="Ref", value_column="paid")
    return prepare(LOG, settings, items)[0].without_unlogged_items()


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


def test_a_notice_counts_the_items_that_the_catalogue_covers():
    _, counts = prepare(LOG, DataSettings(**UNFILTERED, item_column="Ref"), pl.DataFrame(ITEMS))
    assert "The catalogue has 2 of the log's 3 items, and 1 others." in counts["notices"]
    assert counts["items"] == 3


def test_what_a_catalogue_lacks_stays_none():
    log = details(pl.DataFrame(ITEMS)["id", "genre"])
    assert log.item_names is log.item_values is None
    assert log.label(0) == "7"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("item,name\n7,a\n7,b\n", "'7' has both the name 'a' and 'b'"),
        ("item,price\n7,1\n7,2\n", "'7' has both the value 1.0 and 2.0"),
        ("item,name\n007,a\n", "none of the log's items.*'007'.*'7'"),
        ("item,weight\n7,0.5\n", "--data.catalogue_name_column"),
        ("a,b\nx1,c\nx2,d\n", "--data.catalogue_item_column"),
        ("item,price\n7,free\n", "'free' is no number"),
        ("item,name\n7,a,b\n", "more fields than the header"),
        ("item,embedding\n7,1 2\n8,1\n", "same length"),
        ("item,embedding\n7,1 nan\n", "finite numbers"),
        ("item,embedding\n7,1 two\n", "finite numbers"),
        ("item,available\n7,soon\n", "true or false.*'soon'"),
        ("item,name\n", "no items"),
        ("", "no items"),
    ],
)
def test_a_bad_catalogue_is_refused(text, cause, tmp_path):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(InputError, match=rf"catalogue \(--items\).*{cause}"):
        details(tmp_path / "items.csv")


def saved(text, tmp_path):
    (tmp_path / "items.csv").write_text(text, "utf-8")
    return tmp_path / "items.csv"


def test_columns_are_found_by_the_words_in_their_names(tmp_path):
    text = "article_id,prod_name,product_type_name,retail_price\n7,Mug,Kitchen,4\n8,Pot,Garden,2\n"
    log = details(saved(text, tmp_path))
    assert (log.item_names, log.item_categories) == (["Mug", "Pot", ""], ["Kitchen", "Garden", ""])
    np.testing.assert_equal(log.item_values, [4, 2, np.nan])


@pytest.mark.parametrize("names", [("nr", "bez", "gruppe", "preis"), (1, 2, 3, 0)])
def test_flags_name_the_columns(names, tmp_path):
    roles = ("item", "name", "category", "value")
    flags = {f"catalogue_{role}_column": name for role, name in zip(roles, names, strict=True)}
    path = saved("preis,nr,bez,gruppe\n4,7,Becher,Küche\n2,8,Topf,Garten\n", tmp_path)
    log = prepare(LOG, DataSettings(**UNFILTERED, item_column="Ref", **flags), path)[0]
    assert (log.item_names, log.item_categories) == (
        ["Becher", "Topf", ""],
        ["Küche", "Garten", ""],
    )
    np.testing.assert_equal(log.item_values, [4, 2, np.nan])


@pytest.mark.parametrize(
    "items",
    [
        "item,title,category\n7,Mug,a\n8,Pot,b\n7,Mug,sale\n7,Mug,a\n",
        pl.DataFrame(
            {"item": [7, 8], "title": ["Mug", "Pot"], "categories": [["a", "sale"], ["b"]]}
        ),
        pd.DataFrame({"item": [7, 8], "title": ["Mug", "Pot"], "genres": [["a", "sale"], ["b"]]}),
    ],
    ids=["rows", "polars lists", "pandas lists"],
)
def test_an_item_may_have_several_categories(items, tmp_path):
    log = details(saved(items, tmp_path) if isinstance(items, str) else items)
    assert (log.item_names, log.item_categories) == (["Mug", "Pot", ""], ["a|sale", "b", ""])


@pytest.mark.parametrize("bad", ["$5.00 - $9.00", "on request", "€3.50", "3,50"])
def test_one_bad_price_is_one_missing_value(bad, tmp_path):
    log = details(saved(f'item,price\n7,$4.50\n8,"{bad}"\n9,$2.25\n', tmp_path))
    np.testing.assert_equal(log.item_values, [4.5, np.nan, 2.25])


def test_a_catalogue_with_no_header(tmp_path):
    lines = [f"{item}::Film {item}, The (2001)::Drama|Comedy\n" for item in (7, 0, 8, 9)]
    log = details(saved("".join(lines), tmp_path))
    assert log.item_names == [f"Film {item}, The (2001)" for item in (7, 8, 9)]
    assert log.item_categories == ["Drama|Comedy"] * 3


def test_a_column_of_other_ids_serves_as_the_category():
    log = details(pl.DataFrame({"item": [7, 8, 9], "artist": ["31", "31", "5"]}))
    assert (log.item_names, log.item_categories) == (None, ["31", "31", "5"])


@pytest.mark.parametrize("split", ["time", "last-session"])
def test_items_with_no_events_come_last_and_no_model_learns_them(split):
    events, settings = overlapping_events(0), DataSettings(split=split, min_item_events=1)
    plain, log = (prepare(events, settings, x)[0] for x in (None, catalogue_frame(90)))
    assert log.item_ids[: log.n_logged_items] == plain.item_ids and "i89" in log.item_ids
    assert log.learnt("train")[0].item_ids == plain.learnt("train")[0].item_ids


@pytest.mark.parametrize(
    "items",
    [
        pl.DataFrame(
            {
                "id": [7, 8],
                "title": ["Mug", "Pot"],
                "description": ["Holds tea", None],
                "brand": [3.0, None],
                "tags": [["x", "y"], ["z"]],
                "weight": [0.5, 1.25],
                "rating_count": [4, 4],
                "embedding": pl.Series([[1, 0.5], None], dtype=pl.Array(pl.Float64, 2)),
                "available": [True, False],
            }
        ),
        "id,title,description,brand,tags,weight,image_url,Title Embedding,available\n"
        """7,Mug,Holds tea,3,"['x', 'y']",0.5,a.png,"[1. 5e-1]",TRUE\n"""
        "8,Pot,,,['z'],1.25,b.png,,no\n",
        "id;title;description;brand;tags;embedding;available\n"
        "7;Mug;Holds tea;3;x;1,0.5;1\n8;Pot;NA;;z;[];0\n7;Mug;;3;y;;\n",
    ],
    ids=["frame", "saved by pandas", "rows"],
)
def test_descriptions_attributes_embeddings_and_availability(items, tmp_path):
    log = details(saved(items, tmp_path) if isinstance(items, str) else items)
    assert log.item_descriptions == ["Holds tea", "", ""]
    assert log.item_attributes == [{"brand": "3", "tags": "x|y"}, {"tags": "z"}, {}]
    assert log.item_embeddings.tolist() == [[1, 0.5], [0, 0], [0, 0]]
    assert log.item_available.tolist() == [True, False, True]


def test_a_flag_chooses_the_attributes():
    items = pl.DataFrame({"item": [7], "name": "Mug", "brand": "x", "rating": 5})

    def attributes(names):
        settings = DataSettings(**UNFILTERED, item_column="Ref", catalogue_attributes=names)
        return prepare(LOG, settings, items)[0].item_attributes

    assert attributes(["rating"])[0] == {"rating": "5"} and attributes([]) is None
    with pytest.raises(InputError, match=r"must be among .*\['brand', 'rating'\]"):
        attributes(["colour"])


@pytest.mark.parametrize(
    ("change", "row"),
    [
        ({"nr": 7, "colour": "red"}, {"attributes": {"colour": "red"}}),
        ({"nr": 7, "artist": "Adele"}, {"category": "Adele"}),
        ({"item": 7, "description": "A song"}, {"description": "A song"}),
        ({"nr": 7, "preis": 2}, {"value": 2}),
    ],
)
def test_a_change_is_read_as_the_runs_catalogue_was_and_nothing_is_guessed(change, row):
    items = pl.DataFrame({"nr": [7, 8, 9], "artist": ["x", "x", "x"]})
    settings = DataSettings(**UNFILTERED, item_column="Ref")
    roles = prepare(LOG, settings, items)[1]["catalogue_roles"]
    settings = DataSettings(catalogue_value_column="preis")
    assert read_catalogue(pl.DataFrame([change]), settings, Ledger(), roles) == [
        {"item": "7"} | row
    ]


def test_paths_of_categories_are_read_as_one_list():
    items = pl.DataFrame({"item": [1, 2], "categories": [[["Home", "Tea"], ["Gifts"]], [[]]]})
    rows = read_catalogue(items, DataSettings(), Ledger())
    assert [row["category"] for row in rows] == ["Home|Tea|Gifts", None]
