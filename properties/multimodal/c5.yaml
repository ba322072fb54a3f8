# The paper's C5, all that is known of a course: C4, category and level. This is the default.
model: MultimodalLSTM
course_modalities: [text, audio, video, labels]
