"""The frozen model as an environment: one tensor replay, and its Gymnasium faces."""
