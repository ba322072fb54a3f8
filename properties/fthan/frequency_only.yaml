# FTHAN without self-attention: the "frequency domain" row of the paper's ablation (its Table 3).
model: FTHAN
spatial_ratio: 0
