"""HGRU4REC: the network, its user-parallel batches and its training step."""
