"""The baselines that sum over similar items or similar sessions."""
