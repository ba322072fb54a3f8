"""MultimodalLSTM: parallel LSTMs over a course's media and over a learner's feedback."""
