# After paper.yaml: "SASRec+FastText" of the paper's Table 1, and "Removed BERT" of its Table 2.
text_features: [fasttext]
triplet_steps: 0
encoder_refresh: 0
