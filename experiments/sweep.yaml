# A W&B sweep over the agent, against the environment model of the run that HGRU_GYM_RUN names.
# Trials store no weights, so any number of them can share that run. See docs/tracking.md.
name: hgru-agent
project: hgru-gym
program: hgru
method: bayes
run_cap: 30
metric:
  name: valid/best_mrr@20
  goal: maximize
parameters:
  model.settings.group_rate: {distribution: log_uniform_values, min: 2.0e-4, max: 1.0e-2}
  model.settings.group_noise: {distribution: log_uniform_values, min: 0.02, max: 0.4}
  model.settings.batch_size: {values: [128, 256, 512, 1024]}
  model.settings.action_penalty: {distribution: log_uniform_values, min: 1.0e-4, max: 0.1}
command:
  - ${env}
  - ${program}
  - fit
  - --data.run
  - ${envvar:HGRU_GYM_RUN}
  - --model=DDPGModule
  - --model.store=false
  - --trainer.devices=1
  - --trainer.enable_checkpointing=false
  - --trainer.logger=WandbLogger
  - ${args}
