"""Started by path, as `python3 -I -S .../__main__.py SETUP COMMAND...`, under any Python 3."""

import os
import sys

TOO_OLD = 120


def start() -> int:
    if sys.version_info < (3, 9):  # noqa: UP036
        version = sys.version.split()[0]
        sys.stderr.write("spmdjob needs Python 3.9 or later, and this image has " + version + "\n")
        return TOO_OLD
    # Last, because in local mode this is site-packages, which must not shadow the standard library.
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    from spmd_supervisor.protocol.setup import KEEP, PRINT_STACKS

    if sys.argv[1] == KEEP:
        from spmd_supervisor.host.keeper import keep

        return keep(sys.argv[2], int(sys.argv[3]))
    if sys.argv[1] == PRINT_STACKS:
        from spmd_supervisor.command.stacks import print_stacks

        return print_stacks(*sys.argv[2:])
    from spmd_supervisor.supervisor import main

    return main(sys.argv[1], sys.argv[2:])


if __name__ == "__main__":
    sys.exit(start())
