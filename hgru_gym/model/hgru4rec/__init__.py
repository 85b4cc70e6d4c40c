"""HGRU4REC, its losses and its batches."""
