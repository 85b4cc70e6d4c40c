"""The LightningModules, and what fits them."""
