# The FTHAN paper's ablation (its Table 3). Other data, named with --dataset=NAME, gets MOOCCubeX's settings.
title: FTHAN and its branches
description: >-
  Every row gets the same trials, on ids alone. So that two CPU cores can run them all, the rows of a table share a width,
  a window and a batch size, and stop early.
seeds: [2020, 2021]
trials: 6
baseline: FTHAN
settings: {text_features: none, hidden_size: 64}
datasets:
  - dataset: mooccubex-15k
    label: MOOCCubeX
    settings: {MAX_ITEM_LIST_LENGTH: 10, train_batch_size: 512, stopping_step: 2}
  # Its histories are long, and its few validation cases make the curves noisier.
  - dataset: ml-100k
    label: MovieLens
    settings: {MAX_ITEM_LIST_LENGTH: 50, train_batch_size: 1024, stopping_step: 3}
models:
  - {model: FTHAN, space: default}
  - {model: FTHAN, label: Time only, config_files: [time_only.yaml], space: default}
  - {model: FTHAN, label: Frequency only, config_files: [frequency_only.yaml], space: default}
  # The shortcut is a fixed low-pass filter, so the branches are also compared without it, as in the paper.
  # On ml-100k these rows need four times as many epochs. Remove their `datasets` to run them there or on other data.
  - model: FTHAN
    label: FTHAN without shortcut
    settings: {shortcut: 0}
    datasets: [mooccubex-15k]
    space: default
  - model: FTHAN
    label: Time only without shortcut
    config_files: [time_only.yaml]
    settings: {shortcut: 0}
    datasets: [mooccubex-15k]
    space: default
