"""The LightningModules, and what judges, logs and resumes them."""
