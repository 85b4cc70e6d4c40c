"""Training with Lightning, the pipeline and the `hgru` command."""
