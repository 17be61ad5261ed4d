"""`python -m beyond`. Its commands are in commands.py."""

import sys

try:  # this takes seconds, which is long enough to press Ctrl-C
    from beyond.commands import main
    from harness import run_command
except KeyboardInterrupt:
    print("Stopped.", file=sys.stderr)
    sys.exit(130)

if __name__ == "__main__":
    run_command(main)
