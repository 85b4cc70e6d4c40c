"""The keys of the validation metrics that choose a stage's best epoch."""

CHOICE_METRIC = "valid/mrr@20"
REWARD_METRIC = "valid/reward"
