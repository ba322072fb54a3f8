# A small sweep that needs no download.
model: SemanticSASRec
dataset: mooc-demo
settings: {text_features: none, epochs: 12}
search: optuna
trials: 12
space:
  learning_rate: {low: 3e-4, high: 1e-2, log: true}
  hidden_dropout_prob: {low: 0.1, high: 0.5}
  hidden_size: [32, 64]
