# After paper.yaml: "SASRec+BERT" of the paper's Table 1, and "Removed FastText" of its Table 2.
text_features: [encoder]
