"""Compares policies against a simulated user."""
