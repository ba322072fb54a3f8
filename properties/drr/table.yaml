# The DRR paper's table. Choose the data with --dataset=NAME.
title: DRR and its paper's baselines
description: >-
  Every row gets the same trials. So that two CPU cores can run them all, the rows share batches of 1,024 and stop early,
  and the backbones of DRR and DQN have a width of 64 and a window of 10.
seeds: [2020, 2021]
trials: 6
baseline: DRR
settings:
  metrics: [Hit, NDCG, Recall, Precision]
  topk: [5, 10, 15, 20]
  train_batch_size: 1024
  stopping_step: 2
datasets: [mars-fr, mooccubex-15k]
models:
  - {model: DRR, settings: &backbone {MAX_ITEM_LIST_LENGTH: 10, hidden_size: 64}, space: default}
  - {model: DQN, settings: *backbone, space: default}
  - {model: MF, settings: &quick {eval_step: 3, stopping_step: 1}, space: default}
  - {model: MLP, settings: *quick, space: default}
  - {model: NCF, settings: *quick, space: default}
  - {model: NMF, space: default}
  - {model: SVDpp, settings: *quick, space: default}
