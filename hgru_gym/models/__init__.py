"""Sequence models: HGRU4REC, the interface for other backbones, and how both are trained."""
