"""HGRU4REC, its batches and its training step."""
