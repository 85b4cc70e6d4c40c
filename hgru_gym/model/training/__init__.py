"""Training a backbone: the losses, the negatives, and the steps."""
