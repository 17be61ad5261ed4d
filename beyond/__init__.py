"""What is ours and not the papers': learn classes from a user's photos or texts, add more later, and predict."""

from beyond.api import learn, predict, test
from harness.messages import UserError

__all__ = ["UserError", "learn", "predict", "test"]
