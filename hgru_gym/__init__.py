"""Reinforcement learning on session-aware recommenders. Importing this registers the envs."""

import importlib
from typing import Any

from gymnasium import register

_LAZY = {
    "Backbone": "hgru_gym.models.backbone",
    "HGRU4REC": "hgru_gym.models.hgru4rec",
    "Recurrent": "hgru_gym.models.backbone",
    "Windowed": "hgru_gym.models.backbone",
    "allow_imports": "hgru_gym._support.imports",
    "check_backbone": "hgru_gym.models.checker",
    "save_backbone": "hgru_gym.models.weights",
    "InputError": "hgru_gym.errors",
    "Outcome": "hgru_gym.envs.rewards",
    **dict.fromkeys(("Feedback", "LoggedUser", "SimulatedUser", "User"), "hgru_gym.envs.users"),
    "PolicyAgent": "hgru_gym.external.policy",
    "Recommender": "hgru_gym.recommender",
    "Run": "hgru_gym.api",
    "compare": "hgru_gym.evaluation.comparison",
    "evaluate_policy": "hgru_gym.external.policy",
    "evaluate_ranker": "hgru_gym.external.ranker",
    "train": "hgru_gym.api",
}
__all__ = sorted(_LAZY)

for _id, _options in {
    "HGRU4REC-v0": {"strategy": "noise"},
    "HGRU4REC-Memory-v0": {"strategy": "memory"},
    "HGRU4REC-Boost-v0": {"strategy": "boost"},
    "HGRU4REC-Sim-v1": {"strategy": "slate", "user": "hgru_gym.SimulatedUser"},
}.items():
    register(
        _id,
        entry_point="hgru_gym.envs.single:HGRU4RECEnv",
        vector_entry_point="hgru_gym.envs.vector:HGRU4RECVectorEnv",
        kwargs=_options,
        disable_env_checker=True,  # it takes tensors for faults; the tests run the full checker
    )


def __getattr__(name: str) -> Any:
    if name == "sb3":
        return importlib.import_module("hgru_gym.sb3")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'hgru_gym' has no attribute {name!r}")
