# After paper.yaml: "SASRec" of the paper's Table 1, and "Removed semantic feature modeling" of its Table 2.
text_features: none
triplet_steps: 0
encoder_refresh: 0
