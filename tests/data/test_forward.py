"""Nothing after a cut shapes what is fitted before it."""

from dataclasses import fields, replace

import numpy as np
import polars as pl
import pytest

from hgru_gym.data.demo import demo_log
from hgru_gym.data.settings import DataSettings
from hgru_gym.runs.claim import claimed
from hgru_gym.runs.prepared import Prepared
from lightning_modules.pipeline import Stages
from lightning_modules.tracking import Tracker
from tests.support import QUIET, TINY

DATA = DataSettings(value_column="price")
# The split that begins at a cut, and the sessions and the model that lie before it.
CUTS = [("agent", "environment", "environment"), ("test", "train", "hgru4rec")]


def original_and_changed(seed, split):
    """Two logs with the same times and sessions, which share nothing else once `split` begins."""
    generator = np.random.default_rng(seed)
    rows = demo_log(users=20, items=60, topics=3, seed=seed, timeless=True)

    def draw(*choices):
        return pl.Series(generator.choice(np.concatenate(choices), len(rows)))

    # Sessions overlap, so that some run across a cut.
    rows = rows.with_columns(
        session=pl.struct("user", pl.col("time") // 86_400).rank("dense"),
        time=1_700_000_000 + pl.col("time") // 86_400 % 1000 * 60 + pl.col("time") % 86_400,
        type=draw(["view", "view", "view", "cart"]),
        price=draw([1.0, 2.0, np.nan]),
    )
    original = Prepared.of(rows, DATA)
    cut = original.log.session_times[original.log.sessions(split)].min()
    is_late, start = pl.col("time") >= cut, pl.min("time").over("session")
    assert rows.select((is_late & (start < cut)).any()).item()
    changes = {
        "item": draw(rows["item"].unique().sort()[:9], ["a new item", "the newest"]),
        "type": draw(["view", "buy", "a new type"]),
        "price": draw([7.0, np.nan]),
    }
    users = draw(rows["user"].unique().sort(), ["a new user", "the newest"])
    rows = rows.with_columns(
        *(pl.when(is_late).then(new).otherwise(name).alias(name) for name, new in changes.items()),
        user=pl.when(start >= cut).then(pl.lit(users).gather("session")).otherwise("user"),
    )
    changed = Prepared.of(rows, DATA)
    assert "a new item" in changed.log.item_ids and "a new type" in changed.log.type_names
    return original, changed


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("split", "sessions"), [cut[:2] for cut in CUTS])
def test_the_future_changes_nothing_that_a_model_learns_from(seed, split, sessions):
    logs = [prepared.log for prepared in original_and_changed(seed, split)]
    one, other = (log.learnt(sessions)[0] for log in logs)
    assert len(one.items) > 500
    assert logs[0].item_ids[: one.n_items] == logs[1].item_ids[: one.n_items] == one.item_ids
    for field in fields(one):
        np.testing.assert_equal(getattr(one, field.name), getattr(other, field.name), field.name)


@pytest.mark.parametrize(("split", "sessions", "model"), CUTS)
def test_the_future_changes_no_weight_and_no_rule(split, sessions, model, tmp_path):
    # `valid` is there to choose among epochs, so the first model gets only one.
    settings = replace(TINY.model, epochs=1 if model == "environment" else 2)
    stored = []
    for number, prepared in enumerate(original_and_changed(0, split)):
        with claimed(tmp_path / str(number), prepared) as run:
            stages = Stages(run, TINY, QUIET, Tracker())
            stages.model("environment", settings, "environment")
            if model != "environment":
                stages.final_model("environment", model, settings)
            stored.append(run.load(f"models/{model}")[0])
    assert any("rule" in name for name in stored[0])
    np.testing.assert_equal(*stored)
