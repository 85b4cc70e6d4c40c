import json
from typing import get_args

import pytest

from hgru_gym.data.reading.formats import FORMATS
from hgru_gym.data.settings import FormatName
from tests.data.shorthands import refusal, sessions_of


def music_line(session, start, separator, *plays):
    tracks = [{"type": "track", "id": id, "playstart": at, "playratio": None} for id, at in plays]
    relations = json.dumps({"subjects": [{"type": "user", "id": 7}], "objects": tracks})
    return f'event.session\t{session}\t{start}\t{{"numtracks":2}}{separator}{relations}\n'


CASES = [
    (
        "tianchi",
        "user_id,item_id,cat_id,seller_id,brand_id,time_stamp,action_type\n"
        "7,30,1,1,,1101,0\n7,20,1,1,5,0829,0\n7,10,1,1,5,1101,2\n7,40,1,1,5,0830,0\n",
        [["20"], ["40"], ["30", "10"]],
    ),
    (
        "30music",
        music_line(1, 1_400_009_000, " ", (5, 0), (4, 4000))
        + music_line(2, 1_400_000_000, "\t", (1, 200), (3, 0), (2, 200))
        + music_line(3, 1_400_000_000, " "),
        [["3", "1", "2"], ["5", "4"]],
    ),
    (
        "lastfm",
        '7\t2009-04-05T16:46:11Z\tx\t"Weird\t\tIntro\n'
        "7\t2009-04-05T16:46:11Z\tx\tA|B\t\tIntro\n"
        '7\t2009-04-05T16:40:00Z\t\tC\ty\t12" Mix\r\n',
        [['C | 12" Mix', "A||B | Intro", '"Weird | Intro']],
    ),
    (
        "online-retail",
        "InvoiceNo,StockCode,Description,InvoiceDate,CustomerID\n"
        '1,85123A,"A, B",12/13/2010 8:26,7.0\n1,POST,x,12/13/2010 8:26,7.0\n'
        "1,71053,x,12/13/2010 8:26,7.0\nC2,71053,x,12/13/2010 8:27,7.0\n"
        "3,71053,x,12/13/2010 8:28,\n4,22000,x,12/13/2010 8:29,7.0\n",
        [["85123A", "71053"], ["22000"]],
    ),
    (
        "retailrocket",
        "timestamp,visitorid,event,itemid,transactionid\n"
        "1433221332117,7,view,1,\n1433221332116,7,view,2,\n1433229332117,7,transaction,3,40\n",
        [["2", "1"], ["3"]],
    ),
    *(
        (
            "diginetica",
            f"{header};timeframe;eventdate\n2;7;1;900;2016-05-09\n2;7;2;80;2016-05-09\n"
            "2;7;3;1000;2016-05-10\n4;7;5;5000;2016-05-08\n",
            [["5"], ["2", "1", "3"]],
        )
        for header in ("session_id;user_id;item_id", "sessionId;userId;itemId")
    ),
    *(
        (
            "movielens",
            header + "7,9,3,881250949\n7,2,3,881250949\n7,5,1,881250000".replace(",", separator),
            [["5", "9", "2"]],
        )
        for header, separator in [
            ("", "\t"),
            ("", "::"),
            ("userId,movieId,rating,timestamp\n", ","),
        ]
    ),
    (
        "recbole",
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
        "7\t1\t3\t881250949.0\n7\t2\t3\t881250000.0\n",
        [["2", "1"]],
    ),
    (
        "xing",
        "user_id\titem_id\tinteraction_type\tcreated_at\n"
        "7\t1\t1\t1440000000\n7\t2\t4\t1440000001\n7\t3\t3\t1440000002\n",
        [["1", "3"]],
    ),
    (
        None,
        "UserId\tSessionId\tItemId\tTime\n7\t9\t1\t1397982525\n7\t8\t2\t1397982526\n",
        [["1"], ["2"]],
    ),
]


@pytest.mark.parametrize(("name", "text", "expected"), CASES, ids=[case[0] for case in CASES])
def test_format(name, text, expected, tmp_path):
    (tmp_path / "log").write_bytes(text.encode())
    assert sessions_of(tmp_path / "log", format=name) == [("7", items) for items in expected]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [case for case in CASES if case[0] in ("tianchi", "30music", "diginetica", "movielens")],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_distinctive_layout_needs_no_format(name, text, expected, tmp_path):
    (tmp_path / "log").write_bytes(text.encode())
    assert sessions_of(tmp_path / "log") == [("7", items) for items in expected]


def test_lastfm_needs_no_format(tmp_path):
    lines = [f"user_000001\t2009-04-05T16:4{n}:11Z\tx\tA\t\tTrack {n}\n" for n in (2, 1)]
    (tmp_path / "log.tsv").write_text("".join(lines))
    assert sessions_of(tmp_path / "log.tsv") == [("user_000001", ["A | Track 1", "A | Track 2"])]


def test_every_format_has_a_reader_and_a_case():
    assert set(FORMATS) == {case[0] for case in CASES} == {None, *get_args(FormatName)}


@pytest.mark.parametrize("name", get_args(FormatName))
def test_a_log_of_another_layout_is_refused(name, tmp_path):
    (tmp_path / "log").write_text("who,what,when\n7,8,9\n4,5,6\n")
    assert "--format" in refusal(tmp_path / "log", format=name)


@pytest.mark.parametrize("day", ["1341", "0230", "-101"])
def test_a_tianchi_day_that_does_not_exist_is_refused(day, tmp_path):
    (tmp_path / "log").write_text(f"user_id,item_id,time_stamp\n1,2,0101\n1,2,{day}\n")
    assert "--format tianchi" in refusal(tmp_path / "log", format="tianchi")


def test_a_malformed_line_is_named(tmp_path):
    (tmp_path / "log").write_text("7\t2009-04-05T16:46:11Z\tx\tA\t\tIntro\n\n7\t9\n")
    assert "Line 3 " in refusal(tmp_path / "log", format="lastfm")


def test_xing_drops_repeats_within_a_session_and_users_with_200_sessions(tmp_path):
    rows = [(7, 1, 1, 0), (7, 1, 2, 1), (7, 2, 1, 2), (7, 1, 1, 3), (7, 1, 1, 9000)]
    rows += [(user, 5, 1, 7200 * visit) for user in (199, 200) for visit in range(user)]
    lines = [f"{user}\t{item}\t{kind}\t{1_440_000_000 + at}\n" for user, item, kind, at in rows]
    (tmp_path / "log").write_text("user_id\titem_id\tinteraction_type\tcreated_at\n")
    with (tmp_path / "log").open("a") as file:
        file.writelines(lines)
    expected = [("199", ["5"])] * 199 + [("7", ["1", "1", "2"]), ("7", ["1"])]
    assert sessions_of(tmp_path / "log", format="xing") == expected
