title: MultimodalLSTM, its baselines and its ablations
description: >-
  Every row but Pop gets the same trials. So that two CPU cores can run them all, the rows share batches of 2,048 and stop
  early. MultimodalLSTM has a width of 64 and a window of 10, and reads eight words of each course. tiktok has no order, so
  its histories are shuffled. Its file order would give away the split.
seeds: [2020, 2021]
trials: 6
baseline: MultimodalLSTM
settings:
  metrics: [GAUC, Hit, Recall, NDCG]
  MAX_ITEM_LIST_LENGTH: 10
  hidden_size: 64
  train_batch_size: 2048
  max_words: 8
  stopping_step: 3
datasets:
  - mars-en
  - {dataset: tiktok, settings: {split: given, shuffle_histories: true}}
models:
  - Pop
  - {model: NeuMF, settings: {eval_step: 3, stopping_step: 1}, space: default}
  - {model: MultimodalLSTM, space: default}
  - {model: MultimodalLSTM, label: "C1, ids", config_files: [c1.yaml], space: default}
  - {model: MultimodalLSTM, label: "C2, text", config_files: [c2.yaml], datasets: &mars [mars-en], space: default}
  - {model: MultimodalLSTM, label: "C3, audio", config_files: [c3.yaml], datasets: [tiktok], space: default}
  - {model: MultimodalLSTM, label: "L1, demographics", config_files: [l1.yaml], datasets: *mars, space: default}
  - {model: MultimodalLSTM, label: "L2, explicit", config_files: [l2.yaml], datasets: *mars, space: default}
  - {model: MultimodalLSTM, label: "L3, implicit", config_files: [l3.yaml], datasets: *mars, space: default}
  - {model: MultimodalLSTM, label: LSTM only, config_files: [lstm.yaml], datasets: *mars, space: default}
  - {model: MultimodalLSTM, label: Attention only, config_files: [attention.yaml], datasets: *mars, space: default}
  - {model: MultimodalLSTM, label: Completion, config_files: [completion.yaml], datasets: *mars, space: default}
