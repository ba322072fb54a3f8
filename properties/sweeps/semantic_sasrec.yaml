# SemanticSASRec's main settings. Pass --dataset=NAME to run it on your own data.
model: SemanticSASRec
dataset: mooccubex
settings: {epochs: 60}
search: optuna
trials: 60
grace_epochs: 5 # a low learning rate or much dropout starts slowly
space:
  learning_rate: {low: 5e-4, high: 1e-2, log: true}
  hidden_size: [32, 64, 128]
  n_layers: {low: 1, high: 3}
  n_heads: [1, 2, 4]
  hidden_dropout_prob: {low: 0.1, high: 0.6}
  attn_dropout_prob: {low: 0.0, high: 0.5}
  id_dropout: {low: 0.0, high: 0.5}
  MAX_ITEM_LIST_LENGTH: [10, 20, 50]
