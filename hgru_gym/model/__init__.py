"""Sequence models, and their states over a log."""
