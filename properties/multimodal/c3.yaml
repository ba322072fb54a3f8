# The paper's C3: C2 and audio.
model: MultimodalLSTM
course_modalities: [text, audio]
