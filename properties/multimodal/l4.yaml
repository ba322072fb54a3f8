# The paper's L4: all that is known of a learner. This is the default.
model: MultimodalLSTM
learner_information: [demographics, explicit, implicit]
