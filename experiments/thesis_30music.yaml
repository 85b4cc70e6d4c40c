# The thesis's settings for 30Music: its Tables 2 and 3, and its update schedule.
#   hgru study LOG --format 30music --config experiments/thesis_30music.yaml --out runs/30music
data:
  split: last-session
model:
  hidden_size: 100
  tied_embeddings: false
  init_dropout: 0.0
  session_dropout: 0.1
  user_dropout: 0.3
  embedding_dropout: 0.0
  loss: top1-max
  tanh_scores: true
  negatives: 0
  in_batch_negatives: true
  learning_rate: 0.05
  layer_share: 1.0
  weight_decay: 0.0
  averaging: 0.0
  lanes: 50
  piece_length: 2
  epochs: 10
  patience: null
  warm_start: false
thesis:
  env:
    episode: user
  schedule: thesis
  epochs: 10
  buffer_passes: 30
  batch_size: 100
  gamma: 0.9
  tau: 0.001
  actor_rate: 1.0e-7
  critic_rate: 1.0e-6
