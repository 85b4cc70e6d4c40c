"""The HTTP server of `hgru serve`, and the A/B tests that it runs."""
