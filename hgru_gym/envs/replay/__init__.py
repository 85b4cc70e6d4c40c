"""The dynamics of log replay."""
