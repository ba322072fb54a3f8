# Experiment 2 of the learner-model paper. Make the smaller data sets first, for N in 1500, 3750 and 7500:
#   recbole-mooc convert mooccubex FOLDER --sample=N --dataset=mooccubex-N
title: LearnerCF and user-based CF against the amount of data
seeds: [2020]
baseline: UserCF
metric: f1@10
settings: {split: ratio, metrics: [Hit, NDCG, Precision, Recall, F1, Novelty]}
datasets: [mooccubex-1500, mooccubex-3750, mooccubex-7500, mooccubex-15k]
models: [UserCF, LearnerCF]
