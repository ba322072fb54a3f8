# The paper's Table 2: attention over the LSTM's states. This is the default.
model: MultimodalLSTM
pooling: both
