"""Sparse evidence about each item at a moment, from earlier events alone."""
