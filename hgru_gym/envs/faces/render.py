"""A decision in words, with the log's own ids."""

from collections.abc import Sequence

from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.replay.dynamics import Cursor, Replay

_SHOWN_EVENTS, _SHOWN_ITEMS = 10, 5


def printable(text: str) -> str:
    """`text` with control characters escaped, so that an id cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def names(log: Log, items: Sequence[int]) -> str:
    return ", ".join(printable(log.label(item)) for item in items)


def heading(log: Log, session: int, place: str, items: Sequence[int]) -> list[str]:
    user = printable(log.user_ids[log.session_users[session]])
    return [
        f"user {user}, session {log.session_numbers[session] + 1}, {place}",
        f"  so far:  {'..., ' * (len(items) > _SHOWN_EVENTS)}{names(log, items[-_SHOWN_EVENTS:])}",
    ]


def describe(replay: Replay, cursor: Cursor, action: Tensor | None) -> str:
    """The session, the top items with and without `action`, and the target, for one row."""
    log = replay.log
    session, seen = replay.sessions[int(cursor.slot)], int(cursor.seen)
    items = log.session_items(session)
    lines = heading(log, session, f"event {seen} of {len(items)}", items[:seen].tolist())
    if seen == len(items):
        return "\n".join([*lines, "  the session has ended\n"])
    lines.append(f"  target:  {names(log, [items[seen]])}")
    zero = cursor.state.new_zeros(1, replay.action_size)
    choices = {"neutral:": (replay.at(cursor.slot, cursor.seen), zero)}
    if action is not None:
        choices["agent:"] = cursor, action
    for label, (at, taken) in choices.items():
        top = (
            replay.scores(at, taken)[0]
            .topk(min(_SHOWN_ITEMS, replay.model.n_items))
            .indices.tolist()
        )
        rank = int(replay.strategy.ranks(replay, at, taken[:, None]))
        place = rank if rank <= replay.cutoff else f"beyond {replay.cutoff}"
        lines.append(f"  {label:<9}{names(log, top)} (target's rank: {place})")
    return "\n".join(lines) + "\n"
