"""`report.html`: a run's or a study's results as one self-contained page."""

from hgru_gym.report.page import write_report

__all__ = ["write_report"]
