# FTHAN without its frequency branch: the "time domain" row of the paper's ablation (its Table 3).
model: FTHAN
spatial_ratio: 1
