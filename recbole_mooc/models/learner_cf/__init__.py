"""LearnerCF: collaborative filtering on a learner model, for guests, new sign-ups and returning learners."""
