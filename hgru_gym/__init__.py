"""Reinforcement learning on session-aware recommenders. Importing this registers the envs."""

import importlib
from typing import Any

from gymnasium import register

__all__ = ["InputError", "Outcome", "Recommender", "Run", "evaluate_policy", "train"]
_LAZY = {
    "InputError": "hgru_gym.errors",
    "Outcome": "hgru_gym.envs.rewards",
    "Recommender": "hgru_gym.recommender",
    "Run": "hgru_gym.api",
    "evaluate_policy": "hgru_gym.evaluation.policy",
    "train": "hgru_gym.api",
}

for _id, _strategy in {
    "HGRU4REC-v0": "noise",
    "HGRU4REC-Memory-v0": "memory",
    "HGRU4REC-Boost-v0": "boost",
}.items():
    register(
        _id,
        entry_point="hgru_gym.envs.single:HGRU4RECEnv",
        vector_entry_point="hgru_gym.envs.vector:HGRU4RECVectorEnv",
        kwargs={"strategy": _strategy},
    )


def __getattr__(name: str) -> Any:
    if name == "sb3":
        return importlib.import_module("hgru_gym.sb3")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'hgru_gym' has no attribute {name!r}")
