"""The Python API: `train`, and the `Run` that it returns."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from hgru_gym import runs
from hgru_gym.errors import InputError, require

if TYPE_CHECKING:
    import torch

    from hgru_gym.agents.settings import AgentSettings
    from hgru_gym.data.reading.source import Source
    from hgru_gym.data.settings import DataSettings
    from hgru_gym.models.settings import ModelSettings
    from hgru_gym.recommender import Recommender


class Run(runs.Run):
    """A run folder, which holds a prepared log, the trained weights and the test results.

    Args:
        path: A folder that `train` or an `hgru` command wrote.

    Examples:
        ```python
        import hgru_gym

        run = hgru_gym.Run("runs/shop")
        print(run.results().filter(subset="all"))
        print(run.events("valid").head())
        print(run.recommender().recommend(user="user-1", items=["item-1"], k=5))
        ```
    """

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def results(self) -> pl.DataFrame:
        """Return the test metrics and the number of `targets`, by `method` and `subset`."""
        self.require_scored()
        rows = [
            {"method": method, "subset": subset, **figures}
            for method, subsets in self.read_json("results.json")["test"].items()
            for subset, figures in subsets.items()
        ]
        return pl.DataFrame(rows, infer_schema_length=None).select(pl.exclude("targets"), "targets")

    def events(self, split: str = "train") -> pl.DataFrame:
        """Return the events of a split, in each session's order.

        The columns are `user`, `session` (the user's nth), `item` and `time`. The default split,
        `train`, is all that a model may learn from.
        """
        log = self.log
        events = log.events(log.sessions(split))
        sessions = log.session_of_event[events]
        times = None if log.event_times is None else log.times[events]
        return pl.select(
            user=pl.Series(log.user_ids).gather(log.session_users[sessions]),
            session=pl.Series(log.session_numbers[sessions] + 1, dtype=pl.Int32),
            item=pl.Series(log.item_ids).gather(log.items[events]),
            time=pl.lit(times).cast(pl.Datetime("us", "UTC")),
        )

    def remove_method(self, name: str) -> None:
        """Remove a method that `evaluate_policy` or `evaluate_ranker` added to the results.

        Examples:
            ```python
            import hgru_gym

            run = hgru_gym.Run("runs/shop")
            hgru_gym.evaluate_ranker(
                lambda queries, k: [["item-1"] for _ in queries], run=run, name="teapot"
            )
            run.remove_method("teapot")
            ```
        """
        from hgru_gym.external.entry import remove

        remove(self, name)

    def recommender(self, device: "str | torch.device" = "auto", **options: Any) -> "Recommender":
        """Return a new `Recommender` for the run. `options` are those of `Recommender.load`."""
        from hgru_gym.recommender import Recommender

        return Recommender.load(self.path, device, **options)

    def update(
        self,
        new_log: "Source | None" = None,
        out: str | Path | None = None,
        *,
        data: "DataSettings | Mapping[str, Any] | None" = None,
        items: "Source | None" = None,
        accelerator: str = "auto",
        quiet: bool = False,
        overwrite: bool = False,
    ) -> "Run":
        """Return a new run that is fitted on all events, as `hgru update` makes it.

        Its served model warm-starts from this run's, and learns from the test days too. This run
        is never changed.

        Args:
            new_log: A log like the run's, which may overlap it, an event store, or a saved file.
            out: The new run folder.
            data: How to read `new_log`, over the run's own settings.
            items: A catalogue, whose rows add to those of the run or replace them.
            accelerator: `cpu`, `cuda`, or `auto` for a GPU if there is one.
            quiet: Print nothing.
            overwrite: Replace a run that is in `out`.

        Examples:
            ```python
            import hgru_gym

            updated = hgru_gym.Run("runs/shop").update("clicks.csv", out="runs/shop-2")
            updated.recommender().recommend(user="user-1", items=["item-1"], k=5)
            ```
        """
        if out is None:
            raise InputError("An update leaves this run as it is: give a new folder as `out`.")
        from lightning_modules import calls  # imported late, as it brings Lightning

        calls.update(self, new_log, out, data, accelerator, quiet, items=items, overwrite=overwrite)
        return Run(out)


def train(
    frame_or_path: "Source",
    out: str | Path,
    *,
    data: "DataSettings | Mapping[str, Any] | None" = None,
    model: "ModelSettings | Mapping[str, Any] | None" = None,
    agent: "AgentSettings | Mapping[str, Any] | None" = None,
    seed: int = 0,
    items: "Source | None" = None,
    preset: str = "ranker",
    methods: Collection[str] = (),
    accelerator: str = "auto",
    quiet: bool = False,
    overwrite: bool = False,
) -> Run:
    """Train the models and the agent and print the test results, as `hgru run` does.

    Settings in a dict, which may be nested, override the preset's. A dataclass replaces them all.
    Repeating an interrupted call resumes it.

    Args:
        frame_or_path: The log: a pandas or polars frame, a file, or a folder of parts.
        out: The run folder.
        data: How the log is read, filtered and split.
        model: Which model is trained, and how.
        agent: The agent, with its env's settings under `env`.
        seed: Seeds every stage.
        items: A catalogue's frame or path: item ids with names, categories or values.
        preset: `ranker`, `boost`, `memory`, `thesis-noise` or `thesis-gate`.
        methods: Controls and tuned baselines to score too.
        accelerator: `cpu`, `cuda`, or `auto` for a GPU if there is one.
        quiet: Print nothing.
        overwrite: Replace a run that is in `out`.

    Examples:
        ```python
        import hgru_gym

        run = hgru_gym.train("clicks.csv", "runs/clicks", agent={"env": {"reward": "hit"}})
        print(run.results().filter(subset="all"))
        ```
    """
    require(not isinstance(methods, str), f"methods is a list of names, such as [{methods!r}].")
    from lightning_modules import calls  # imported late, as it brings Lightning

    given = {"data": data, "model": model, "agent": agent, "seed": seed}
    calls.train(
        frame_or_path,
        out,
        preset,
        given,
        accelerator,
        quiet,
        items=items,
        methods=methods,
        overwrite=overwrite,
    )
    return Run(out)
