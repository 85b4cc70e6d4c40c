"""Tuning with Optuna: the search, its ranges and its storage."""

from lightning_modules.tuning.search import tune

__all__ = ["tune"]
