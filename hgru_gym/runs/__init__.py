"""The run folder: what it stores, whose it is, and the settings that it was made with."""

from hgru_gym.runs.run import DEMO_RUN, Run

__all__ = ["DEMO_RUN", "Run"]
