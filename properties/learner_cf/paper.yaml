# LearnerCF as near to the learner-model paper as its text allows: none of our additions to the votes.
classifier: lstm_max
ability_width: 1
in_class: 1
rating_weight: 1
length_exponent: 0.5
rarity_exponent: 0
popularity_damping: 0
interest_boost: 0
order_exponent: 0
earlier_weight: 1
trend_exponent: 0
