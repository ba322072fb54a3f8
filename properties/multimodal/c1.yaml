# The paper's C1, the digital modality alone: a course is its id.
model: MultimodalLSTM
course_modalities: none
