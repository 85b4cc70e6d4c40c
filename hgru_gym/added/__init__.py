"""Users' own policies and rankers, scored as the built-in methods are, and added to a run."""
