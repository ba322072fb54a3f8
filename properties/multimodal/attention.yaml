# The paper's Table 2: attention over the steps, without an LSTM. It is blind to their order.
model: MultimodalLSTM
pooling: attention
