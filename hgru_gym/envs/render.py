"""Renders a decision as text, with the log's own ids."""

from collections.abc import Iterator

from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.dynamics import Step
from hgru_gym.envs.replay import Replay, ReplayStep
from hgru_gym.envs.simulator import SimulatedStep, Simulator
from hgru_gym.sessions import SessionBatch

_SHOWN_EVENTS, _SHOWN_ITEMS = 10, 5
_ENDED = "the session has ended"


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that an id cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def render_row(sessions: SessionBatch, step: Step | None, row: int) -> str:
    """Describe one row's last `step` or, if that is None, the decision that is due."""
    one = (step.before if step else sessions).take(slice(row, row + 1))
    log, length, session = one.source.log, int(one.length), one.sessions[0]
    if isinstance(one.source, Replay):
        place = f"event {length} of {log.session_lengths[session]}"
        action = step.action[None, None, row] if isinstance(step, ReplayStep) else None
        lines = _replayed(one.source, one, action)
    else:
        assert isinstance(one.source, Simulator) and isinstance(step, SimulatedStep | None)
        place = f"simulated event {length}"
        lines = _simulated(one.source, one, step, row)
    user = printable(log.user_ids[log.session_users[session]])
    heading = f"user {user}, session {log.session_numbers[session] + 1}, {place}"
    items = _names(log, one.recent_items(_SHOWN_EVENTS).flip(1))
    so_far = f"so far:  {'..., ' * (length > _SHOWN_EVENTS)}{items}"
    return "\n  ".join([heading, so_far, *lines]) + "\n"


def _replayed(replay: Replay, session: SessionBatch, action: Tensor | None) -> Iterator[str]:
    if not session["neutral_ranks"]:
        yield _ENDED
        return
    yield f"target:  {_names(replay.log, session['targets'])}"
    neutral = replay.at_rows(session.row), replay.model.zeros(1, 1, replay.action_size)
    for label, (at, taken) in {"neutral:": neutral, "agent:": (session, action)}.items():
        if taken is not None:
            top = _names(replay.log, replay.strategy.slates(at, taken, _SHOWN_ITEMS))
            rank = int(replay.strategy.ranks(at, taken, replay.cutoff))
            place = rank if rank <= replay.cutoff else f"beyond {replay.cutoff}"
            yield f"{label:<9}{top} (target's rank: {place})"


def _simulated(
    simulator: Simulator, session: SessionBatch, step: SimulatedStep | None, row: int
) -> Iterator[str]:
    log = simulator.log
    if step is None:
        top = simulator.model.catalogue.top_k(session.state, simulator.slate_size)
        yield f"neutral: {_names(log, top)}"
        return
    taken = _names(log, step.items[row])
    how = "a click" if step.outcome.hit[row] else "not a click" if taken else "the user gave up"
    yield f"slate:   {_names(log, step.outcome.slate[row])}"
    yield f"took:    {taken or '-'} ({how})"
    if step.terminated[row]:
        yield _ENDED


def _names(log: Log, items: Tensor) -> str:
    return printable(", ".join(map(log.label, items[items >= 0].tolist())))
