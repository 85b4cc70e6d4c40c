"""Settings that a run, a checkpoint or a study stored: parsed into their dataclass, then compared.

A field's `metadata` may hold:
    `if_absent`: the value that work stored before the field existed had. By default its default.
    `speed_only`: true if stored work goes on under any value.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar, get_args, get_type_hints

from hgru_gym.errors import InputError, require

Settings = TypeVar("Settings")


def parse_settings(kind: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """The dataclass `kind`, nested ones too, from what `asdict` gave in any version so far."""
    known, hints = fields(kind), get_type_hints(kind)  # type: ignore[arg-type]
    unknown = sorted(set(stored) - {field.name for field in known})
    require(
        not unknown,
        f"The stored settings hold {', '.join(unknown)}, which this version does not know: "
        "upgrade hgru-gym.",
    )
    values = {one.name: one.metadata["if_absent"] for one in known if "if_absent" in one.metadata}
    values = {one.name: {} for one in known if is_dataclass(hints[one.name])} | values | {**stored}
    return kind(**{name: _parse(hints[name], value) for name, value in values.items()})


def differences(stored: Any, wanted: Any, name: str = "") -> Iterator[str]:
    """Each way in which `stored` is not `wanted`: a dataclass, or a mapping that may hold some."""
    prefix = f"{name}." if name else ""
    if is_dataclass(wanted) and isinstance(stored, Mapping):
        stored = parse_settings(type(wanted), stored)
    if is_dataclass(wanted) and type(stored) is type(wanted):
        for key in (field.name for field in fields(wanted) if not field.metadata.get("speed_only")):
            yield from differences(getattr(stored, key), getattr(wanted, key), prefix + key)
    elif isinstance(wanted, Mapping) and isinstance(stored, Mapping):
        # At the top, more may be stored than is asked about.
        for key in {**wanted, **stored} if name else wanted:
            yield from differences(stored.get(key), wanted.get(key), prefix + key)
    elif _as_stored(stored) != _as_stored(wanted):
        yield f"{name}={stored!r}, not {wanted!r}"


def require_same(stored: Mapping[str, Any], wanted: Any, subject: str, way_out: str) -> None:
    """Refuse settings other than the `stored` ones, and name the first that differs."""
    for difference in differences(stored, wanted):
        raise InputError(f"{subject} has {difference}: {way_out}.")


def _parse(hint: Any, value: Any) -> Any:
    kinds = [kind for kind in (hint, *get_args(hint)) if is_dataclass(kind)]
    if kinds and isinstance(value, Mapping):
        return parse_settings(kinds[0], value)  # type: ignore[arg-type]
    # Settings are frozen, so what JSON gives as a list was a tuple.
    return tuple(_parse(hint, one) for one in value) if isinstance(value, list) else value


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value, default=repr))
