# The FTHAN paper's Figure 3: the time branch's starting weight.
model: FTHAN
dataset: mooccubex-15k
settings: {text_features: none}
search: grid
space:
  spatial_ratio: [0.1, 0.3, 0.5, 0.7, 0.9]
