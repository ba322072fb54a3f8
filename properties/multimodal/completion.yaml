# The paper's label: whether the learner completes the course. Its AUC is under `details` in result.json.
model: MultimodalLSTM
target: completion
