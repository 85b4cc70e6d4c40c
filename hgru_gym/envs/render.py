"""Renders a decision as text, with the log's own ids."""

from collections.abc import Sequence

from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.envs.dynamics import Step
from hgru_gym.envs.replay import Replay, ReplayStep
from hgru_gym.envs.simulator import SimulatedStep, Simulator
from hgru_gym.sessions import SessionBatch

_SHOWN_EVENTS, _SHOWN_ITEMS = 10, 5


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that an id cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def render_row(sessions: SessionBatch, step: Step | None, row: int) -> str:
    """Describe one row's last `step` or, if there is none, the decision that is due."""
    part = slice(row, row + 1)
    one = (step.before if step else sessions).take(part)
    source, length, session = one.source, int(one.length), one.sessions[0]
    log, items = source.log, one.latest_items(min(length, _SHOWN_EVENTS))[0, ::-1].tolist()
    if isinstance(source, Replay):
        place = f"event {length} of {log.session_lengths[session]}"
        lines = _replayed(source, one, step.action[part] if isinstance(step, ReplayStep) else None)
    else:
        assert isinstance(source, Simulator)
        place = f"simulated event {length}"
        lines = _simulated(source, one, step if isinstance(step, SimulatedStep) else None, row)
    user = printable(log.user_ids[log.session_users[session]])
    heading = f"user {user}, session {log.session_numbers[session] + 1}, {place}"
    so_far = f"so far:  {'..., ' * (length > _SHOWN_EVENTS)}{_names(log, items)}"
    return "\n  ".join([heading, so_far, *lines]) + "\n"


def _replayed(replay: Replay, session: SessionBatch, action: Tensor | None) -> list[str]:
    if not session["neutral_ranks"]:
        return ["the session has ended"]
    lines = [f"target:  {_names(replay.log, session['targets'].tolist())}"]
    choices = {"neutral:": (replay.at_rows(session.row), replay.model.zeros(1, replay.action_size))}
    if action is not None:
        choices["agent:"] = session, action
    for label, (at, taken) in choices.items():
        top = replay.strategy.slates(at, taken[:, None], _SHOWN_ITEMS)[0, 0].tolist()
        rank = int(replay.strategy.ranks(at, taken[:, None], replay.cutoff))
        place = rank if rank <= replay.cutoff else f"beyond {replay.cutoff}"
        lines.append(f"{label:<9}{_names(replay.log, top)} (target's rank: {place})")
    return lines


def _simulated(
    simulator: Simulator, session: SessionBatch, step: SimulatedStep | None, row: int
) -> list[str]:
    log = simulator.log
    if step is None:
        neutral = simulator.model.catalogue.top_k(session.state, simulator.slate_size)
        return [f"neutral: {_names(log, neutral[0].tolist())}"]
    slate, item = step.outcome.slate[row].tolist(), int(step.items[row])
    how = "a click" if step.outcome.hit[row] else "not a click" if item >= 0 else "the user gave up"
    lines = [f"slate:   {_names(log, slate)}", f"took:    {_names(log, [item]) or '-'} ({how})"]
    return lines + ["the session has ended"] * bool(step.terminated[row])


def _names(log: Log, items: Sequence[int]) -> str:
    return ", ".join(printable(log.label(item)) for item in items if item >= 0)
