"""The frozen model as an environment: one tensor core, and its Gymnasium faces."""
