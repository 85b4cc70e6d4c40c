"""`report.html`: a run's or a study's results as one self-contained page."""

from hgru_gym.report.page import holds_no_ids, write_report

__all__ = ["holds_no_ids", "write_report"]
