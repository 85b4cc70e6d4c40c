"""Helpers for devices, files, imports, compilation and random numbers."""
