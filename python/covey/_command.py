"""The `covey` command, which is the Rust one."""

import signal
import sys

from . import _native

# With -P, a folder named covey in the current one cannot stand in for the package.
COMMAND = [sys.executable, "-P", "-m", "covey"]


def main() -> int:
    # Python would only note Ctrl-C, and act on it after the command.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.main(COMMAND[0], COMMAND[1:], sys.argv[1:])
