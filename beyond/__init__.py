"""What is ours and not the papers': learn classes from a user's photos or texts, and predict."""

import importlib
from typing import Any

__all__ = ["Classifier", "UserError", "info", "learn", "predict", "suggest", "test"]


def __getattr__(name: str) -> Any:
    """Import on first use, because torch and scikit-learn take seconds."""
    if name not in __all__:
        raise AttributeError(f"module 'beyond' has no attribute '{name}'")
    return getattr(importlib.import_module("beyond.api"), name)
