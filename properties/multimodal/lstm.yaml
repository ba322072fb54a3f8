# The paper's Table 2: each sequence is its LSTM's last state.
model: MultimodalLSTM
pooling: lstm
