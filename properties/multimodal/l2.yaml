# The paper's L2: a learner is their ratings and comments.
model: MultimodalLSTM
learner_information: [explicit]
