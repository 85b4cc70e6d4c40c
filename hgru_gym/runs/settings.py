"""Parsing and comparing the settings that a run, a checkpoint or a search stored.

A dataclass field's `metadata` may hold:
    `if_absent`: The value for work that was stored before the field existed, if not its default.
    `speed_only`: True if stored work can be resumed under any value.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, get_args, get_type_hints

from hgru_gym.errors import InputError, require

Settings = TypeVar("Settings")


def parse_settings(kind: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """Rebuild the dataclass `kind`, and nested ones, from what `asdict` gave in any release."""
    hints = get_type_hints(kind)
    values: dict[str, Any] = {}
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name in stored:
            values[field.name] = stored[field.name]
        elif "if_absent" in field.metadata:
            values[field.name] = field.metadata["if_absent"]
        elif is_dataclass(hints[field.name]):
            values[field.name] = {}
    unknown = sorted(stored.keys() - values)
    require(
        not unknown,
        f"The stored settings hold {', '.join(unknown)}, which this version does not know: "
        "upgrade hgru-gym.",
    )
    return kind(**{name: _parse_value(hints[name], value) for name, value in values.items()})


def differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    """Describe each way in which `stored` differs from `wanted`, a dataclass or a mapping."""
    prefix = f"{name}." if name else ""
    if is_dataclass(wanted) and isinstance(stored, Mapping):
        stored = parse_settings(type(wanted), stored)
    if is_dataclass(wanted) and type(stored) is type(wanted):
        for key in (field.name for field in fields(wanted) if not field.metadata.get("speed_only")):
            yield from differences(getattr(stored, key), getattr(wanted, key), prefix + key)
    elif isinstance(wanted, Mapping) and isinstance(stored, Mapping):
        # At the top level, more may be stored than is asked about.
        for key in {**wanted, **stored} if name else wanted:
            yield from differences(stored.get(key), wanted.get(key), prefix + key)
    elif _through_json(stored) != _through_json(wanted):
        yield f"{name}={stored!r}, not {wanted!r}"


def require_same(stored: Mapping[str, Any], wanted: Any, subject: str, advice: str) -> None:
    """Refuse settings other than the `stored` ones, and name the first that differs."""
    for difference in differences(stored, wanted):
        raise InputError(f"{subject} has {difference}: {advice}.")


def _parse_value(hint: Any, value: Any) -> Any:
    for kind in (hint, *get_args(hint)):
        if is_dataclass(kind) and isinstance(value, Mapping):
            return parse_settings(kind, value)  # type: ignore[arg-type]
    # Settings are frozen, so what JSON gives as a list was a tuple.
    return tuple(_parse_value(hint, one) for one in value) if isinstance(value, list) else value


def _through_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=repr))
