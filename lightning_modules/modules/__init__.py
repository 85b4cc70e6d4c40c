"""The LightningModules, with their data module, their metrics and their gradient exchange."""
