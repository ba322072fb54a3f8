# The FTHAN paper's Figure 2: the share of frequencies kept.
model: FTHAN
dataset: mooccubex-15k
settings: {text_features: none}
search: grid
space:
  global_ratio: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
