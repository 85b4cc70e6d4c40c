"""A log that is ready to be stored as a run."""

from dataclasses import dataclass
from typing import Any

from hgru_gym.data.log import Log
from hgru_gym.data.settings import DataSettings
from hgru_gym.errors import require
from hgru_gym.runs.run import Run


@dataclass(frozen=True)
class Prepared:
    """A prepared log, the counts for its `data.json`, and the settings that gave it."""

    log: Log
    counts: dict[str, Any]
    settings: DataSettings

    @classmethod
    def of(cls, source: Any, settings: DataSettings, items: Any = None) -> "Prepared":
        """Prepare a file, a frame or (for None) the demo log, or reuse a run folder's log."""
        run = Run.at(source)
        require(
            items is None or not (run or source is None),
            "--items describes the items of a log: give the log itself with it.",
        )
        if run:
            run.require_held_out()
            stored = run.data_settings
            defaults = (DataSettings(), DataSettings(split=stored.split))
            require(
                settings.resolved() == stored or settings in defaults,
                f"{source} was prepared with other data settings: give the log itself instead.",
            )
            return cls(run.log, run.read_json("data.json"), stored)
        from hgru_gym.data.demo import demo_log
        from hgru_gym.data.prepare import prepare

        log, counts = prepare(demo_log() if source is None else source, settings, items)
        return cls(log, {**counts, "synthetic": source is None}, settings.resolved())

    def describe(self) -> str:
        """Return a table of the counts after each step, followed by the notices."""
        columns, steps = ("users", "items", "sessions", "events"), self.counts["steps"]
        title = "Synthetic demo log" if self.counts["synthetic"] else "Log"
        width = max(len(title), *(len(step["step"]) for step in steps))
        line = "{:{width}}{:>12}{:>12}{:>12}{:>12}".format
        lines = [line(title, *columns, width=width)]
        for step in steps:
            cells = ("" if step[column] is None else f"{step[column]:,}" for column in columns)
            lines.append(line(step["step"], *cells, width=width))
        return "\n".join([*lines, *(f"Notice: {notice}" for notice in self.counts["notices"])])
