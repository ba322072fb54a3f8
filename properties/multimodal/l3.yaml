# The paper's L3: a learner is the courses that they opened, and their progress.
model: MultimodalLSTM
learner_information: [implicit]
