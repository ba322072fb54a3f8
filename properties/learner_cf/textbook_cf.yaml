# UserCF without any weighting by popularity: the cosine of enrolments.
length_exponent: 0.5
rarity_exponent: 0
popularity_damping: 0
