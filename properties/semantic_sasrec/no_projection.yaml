# After paper.yaml: "Removed the semantic projection layer" of the paper's Table 2.
text_projection: false
