"""The run folder: its files, their ownership, its stored settings and its older formats."""

from hgru_gym.runs.run import DEMO_RUN, Run

__all__ = ["DEMO_RUN", "Run"]
