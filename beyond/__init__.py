"""What is ours and not the papers': learn classes from a user's photos or texts, and predict."""

# Lazy, because torch and scikit-learn take seconds to load.
lazy from beyond.api import Classifier, UserError, info, learn, predict, suggest, test

__all__ = ["Classifier", "UserError", "info", "learn", "predict", "suggest", "test"]
