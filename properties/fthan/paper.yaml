# What the FTHAN paper states of its set-up, with our additions off: ids alone, Adam with L2, and its two best ratios.
model: FTHAN
text_features: none
learner: adam
weight_decay: 1e-6 # the paper gives no coefficient
weight_averaging: 0
shortcut: 0
loss_type: CE
global_ratio: 0.7
spatial_ratio: 0.5
