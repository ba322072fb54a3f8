# DRR with the settings of its paper. Use with --model=DRR.
actor_learning_rate: 1e-4
critic_learning_rate: 1e-3
tau: 0.001
gamma: 0.99
epsilon: 0.1
episodes: 1000
review_features: auto # TF-IDF where there are reviews; --glove_vectors=FILE adds GloVe
review_words: 300

# Our additions, switched off.
residual_actor: false
anchor: 0
ranking_floor: 0
exploration_noise: 0

# The paper gives neither. This is one update for each step of an episode.
updates_per_episode: 10
replay_batch_size: 32
