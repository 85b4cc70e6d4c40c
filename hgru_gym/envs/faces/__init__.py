"""What the single and the vector env share."""
