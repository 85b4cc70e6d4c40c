"""Reinforcement learning on session-aware recommenders."""
