"""Metrics, paired statistics, slices and the report."""
