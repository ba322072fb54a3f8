# After paper.yaml: the encoder as it was published, which a CPU can afford.
triplet_steps: 0
encoder_refresh: 0
