# The paper's C4: C3 and video.
model: MultimodalLSTM
course_modalities: [text, audio, video]
