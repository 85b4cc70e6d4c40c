"""A decision in words, with the log's own ids."""

from collections.abc import Iterable

from torch import Tensor

from hgru_gym.envs.replay.dynamics import Cursor, Replay

_SHOWN_EVENTS, _SHOWN_ITEMS = 10, 5


def printable(text: str) -> str:
    """`text` with control characters escaped, so that an id cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def describe(replay: Replay, cursor: Cursor, action: Tensor | None) -> str:
    """The session, the top items with and without `action`, and the target, for one row."""
    log = replay.log
    session, seen = replay.sessions[int(cursor.slot)], int(cursor.seen)
    items = log.session_items(session)

    def names(items: Iterable[int]) -> str:
        return ", ".join(printable(log.label(item)) for item in items)

    user = printable(log.user_ids[log.session_users[session]])
    lines = [
        f"user {user}, session {log.session_numbers[session] + 1}, event {seen} of {len(items)}",
        f"  so far:  {'..., ' * (seen > _SHOWN_EVENTS)}{names(items[:seen][-_SHOWN_EVENTS:])}",
    ]
    if seen == len(items):
        return "\n".join([*lines, "  the session has ended\n"])
    lines.append(f"  target:  {names([items[seen]])}")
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
        lines.append(f"  {label:<9}{names(top)} (target's rank: {place})")
    return "\n".join(lines) + "\n"
