"""Read a log, cut it into sessions, filter it and split it."""
