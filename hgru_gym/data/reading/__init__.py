"""From files and frames to events."""
