"""What `hgru simulate` does with the simulator: check it, train agents in it, compare them."""
