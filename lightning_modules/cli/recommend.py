"""`hgru recommend`: print or save a run's recommendations."""

import argparse
import io
import json
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hgru_gym._support.files import local_path, write_bytes
from hgru_gym.errors import InputError, require
from lightning_modules.cli import plain_parser

if TYPE_CHECKING:
    import polars as pl

_FILTERS = ("among", "categories", "max_per_category", "exclude_seen", "exclude_history", "exclude")
_QUERY_KEYS = ("user", "items", "history", "at", "session")
_KEYS = _QUERY_KEYS + _FILTERS


def _parse(command: str, arguments: Sequence[str]) -> argparse.Namespace:
    parser = plain_parser(command)
    add = parser.add_argument
    add("run", help="The run folder.")
    add("--user", help="Without it, a new user.")
    add(
        "--items",
        nargs="*",
        action="extend",
        help="The session so far. Without the flag, the user's open session in the store, if any.",
    )
    add("--session", help="The id of the open session. A guest needs it.")
    add(
        "--history",
        nargs="+",
        action="append",
        default=[],
        metavar="ITEM",
        help="A session since training. Repeat the flag for more, oldest first.",
    )
    add(
        "--at",
        metavar="TIME",
        help="Answer as of this ISO time, UTC if it has no zone, from all of the log before it.",
    )
    add(
        "--batch",
        type=Path,
        help=f"A JSON Lines file of queries, with the keys {', '.join(_KEYS)}. Prints a line each.",
    )
    add("-k", type=int, default=5, help="How many items.")
    add("--agent", default=True, help="A stored agent's name, such as long-term.")
    add("--no-agent", dest="agent", action="store_false", help="Ask the frozen model alone.")
    add("--exclude-seen", action="store_true", help="Leave out the session's items.")
    add("--exclude-history", action="store_true", help="And the user's past ones.")
    add(
        "--exclude", nargs="+", action="extend", default=[], metavar="ITEM", help="Leave these out."
    )
    add("--among", nargs="+", action="extend", metavar="ITEM", help="Choose only from these.")
    add("--categories", nargs="+", action="extend", help="Choose only from these categories.")
    add("--max-per-category", type=int, help="The most items of one category.")
    add("--store", help="An event store: a SQLite file, or a PostgreSQL URL.")
    add("--observed", help="Events that `Recommender.save` wrote.")
    add("--out", help="Write every user's next items, or those of --user, as .csv or .parquet.")
    add("--device", default="auto", help="A torch device.")
    return parser.parse_args(arguments)


def _time(text: Any, name: str) -> datetime | None:
    """Parse an ISO time. `name` says where it was given, for the error message."""
    if text is None:
        return None
    # Without the dash, some epoch numbers would pass for dates.
    if isinstance(text, str) and re.match(r"\d{4}-", text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    raise InputError(f"{name} must be a time such as 2024-05-01T12:30:00Z; it is {text!r}.")


def _read_batch(path: Path) -> list[dict[str, Any]]:
    """Return the queries of a JSON Lines file, each as the arguments of a `Query`."""
    try:
        content = path.expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as Unicode text: {error}") from error
    queries = []
    for number, line in enumerate(filter(str.strip, re.split("[\r\n]", text)), 1):
        query: Any = None
        with suppress(ValueError, RecursionError):
            query = json.loads(line)
        require(
            isinstance(query, dict)
            and set(query) <= set(_KEYS)
            and all(isinstance(query.get(key, []), list) for key in ("items", "history")),
            f'Query {number} of {path} must be one line like {{"user": "U", "items": ["A"]}}; '
            f"it is {line!r:.80}.",
        )
        queries.append(query | {"at": _time(query.get("at"), f'"at" in query {number} of {path}')})
    return queries


def _require_replaceable(path: Path) -> None:
    """Refuse to overwrite anything but earlier recommendations, such as a log or saved events."""
    import polars as pl

    suffix = path.suffix.lower()
    require(suffix in (".csv", ".parquet"), f"--out {path} must end in .csv or .parquet.")
    if not path.exists() or not path.stat().st_size:
        return
    scan = pl.scan_parquet if suffix == ".parquet" else pl.scan_csv
    with suppress(OSError, pl.exceptions.PolarsError):
        if scan(path, glob=False).collect_schema().names() == ["user", "rank", "item", "score"]:
            return
    raise InputError(f"{path} holds something other than recommendations: choose another --out.")


def _write_frame(frame: "pl.DataFrame", path: Path) -> None:
    from hgru_gym.report.tables import as_csv

    content = io.BytesIO()
    if path.suffix.lower() == ".parquet":
        frame.write_parquet(content)
    else:
        content.write(as_csv(frame).encode())
    write_bytes(path, content.getvalue())


def main(command: str, arguments: Sequence[str]) -> None:
    """Parse the arguments, and print the answers or write them to a file."""
    options = _parse(command, arguments)
    options.at = _time(options.at, "--at")
    single = {name: getattr(options, name) for name in _QUERY_KEYS}
    shared = {name: getattr(options, name) for name in ("k", "agent", *_FILTERS)}
    require(
        not (options.batch and any(single.values())),
        "--batch holds its queries: leave --user, --items, --history, --session and --at out.",
    )
    if out := options.out and local_path(options.out):
        require(
            not (options.batch or options.items or options.history),
            "--out is for users' next sessions: leave --batch, --items and --history out.",
        )
        _require_replaceable(out)
    queries = _read_batch(options.batch) if options.batch else [single]

    from hgru_gym.envs.render import printable
    from hgru_gym.recommender import Query, Recommender
    from hgru_gym.recommender.store import EventStore

    if options.store:
        EventStore(options.store, create=False).close()  # a mistyped path must not make a new one
    with warnings.catch_warnings(record=True, action="always") as caught:
        recommender = Recommender.load(
            options.run, options.device, store=options.store, observed=options.observed
        )
        if out:
            users = None if options.user is None else [options.user]
            _write_frame(recommender.recommend_frame(users=users, at=options.at, **shared), out)
            queries = []
        answers = recommender.recommend_batch([Query(**one) for one in queries], **shared)
    for warning in caught:
        print(warning.message, file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    names = dict(zip(recommender.log.item_ids, recommender.log.item_names or (), strict=False))
    for query, answer in zip(queries, answers, strict=True):
        if options.batch:
            named = {"names": [names.get(item, "") for item, _ in answer]} if names else {}
            print(json.dumps({"user": query.get("user"), "recommendations": answer, **named}))
            continue
        for item, score in answer:
            name = f"\t{printable(names.get(item, ''))}" if names else ""
            print(f"{printable(item)}\t{score:.4f}{name}")
