"""HGRU4REC, its losses, its batches and its row-sparse optimiser."""
