"""The dynamics of a user who is fitted on the log, and who reacts to a slate."""
