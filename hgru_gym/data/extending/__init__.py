"""A prepared log with a later one added to it, and nothing held out."""
