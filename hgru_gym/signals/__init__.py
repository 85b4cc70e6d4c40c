"""Candidate generation, and the hand-crafted signals that describe each candidate."""
