"""The files that people read of a run or a study: its results, its report and its tables."""

from hgru_gym.report.page import holds_no_ids, write_report

__all__ = ["holds_no_ids", "write_report"]
