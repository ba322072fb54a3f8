# The paper's C2: C1 and text.
model: MultimodalLSTM
course_modalities: [text]
