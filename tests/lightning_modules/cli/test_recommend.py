"""A batch file gives the same queries however it was saved, and a broken one is refused."""

import pytest

from hgru_gym.errors import InputError
from lightning_modules.cli.recommend import _read_batch

TEXT = '{"user": "café", "items": ["007"]}\n\n{"items": [7]}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, line_end, tmp_path):
    (tmp_path / "batch").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert _read_batch(tmp_path / "batch") == [
        {"user": "café", "items": ["007"], "at": None},
        {"items": [7], "at": None},
    ]


@pytest.mark.parametrize(
    "line",
    ['{"items": ["a"],}', '{"items": null}', '{"item": "a"}', "[" * 10_000],
    ids=list("abcd"),
)
def test_a_broken_query_is_named(line, tmp_path):
    (tmp_path / "batch").write_text(TEXT + line, "utf-8")
    with pytest.raises(InputError, match="Query 3 of"):
        _read_batch(tmp_path / "batch")
