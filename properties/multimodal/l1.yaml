# The paper's L1: a learner is their demographics.
model: MultimodalLSTM
learner_information: [demographics]
