"""`python -m beyond`. Its commands are in commands.py."""

from beyond.console import beyond

if __name__ == "__main__":
    beyond()
