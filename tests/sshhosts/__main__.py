"""Run a command on the laptop, while some hosts are up."""

import argparse
import signal
import sys

from tests.sshhosts import Rig, obstacle


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sshhosts", description=__doc__)
    parser.add_argument("hosts", type=int, help="how many: vm0, vm1...")
    parser.add_argument("command", nargs="+", help="it finds the shared folder in $SHARED")
    arguments = parser.parse_args()
    if reason := obstacle():
        sys.exit(reason)
    with Rig(arguments.hosts) as rig:
        # Ctrl-C reaches the command too, which needs its hosts while it winds down.
        signal.signal(signal.SIGINT, lambda *_: None)
        return rig.laptop.start(*arguments.command, stdin=None).wait()


if __name__ == "__main__":
    sys.exit(main())
