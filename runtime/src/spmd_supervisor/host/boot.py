"""The first thing that a host's Python runs. It arrives on standard input, and stands alone.

It must reach its check of the version under Python 3.6. It installs this release's runtime unless
the host has it, and then becomes the agent. Until then it speaks in lines.
"""

import os
import sys

READY, WANTS_THE_RUNTIME, PROBLEM = "ready", "wants", "problem "
# Under the home folder.
ROOT = ".spmdjob"


def _say(words: str) -> None:
    sys.stdout.buffer.write(words.encode(errors="replace") + b"\n")
    sys.stdout.flush()


def _install(folder: str) -> None:
    import io
    import shutil
    import tempfile
    import zipfile

    _say(WANTS_THE_RUNTIME)
    archive = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
    try:
        zipfile.ZipFile(io.BytesIO(archive)).extractall(draft)
        os.rename(draft, folder)
    except OSError:
        if not os.path.isdir(folder):  # Or another connection has just installed it.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _boot(release: str) -> str:
    """Returns only if there is a problem."""
    if sys.version_info < (3, 9):  # noqa: UP036
        version = sys.version.split()[0]
        fix = "install 3.9 or later, and name it with --python"
        return f"its {sys.executable} is Python {version}; {fix}"
    if not os.path.exists("/proc/self/stat"):
        return f"it runs {sys.platform}, and a host must run Linux"
    root = os.path.join(os.path.expanduser("~"), ROOT)
    folder = os.path.join(root, "releases", release)
    try:
        if not os.path.isdir(folder):
            os.makedirs(root, 0o700, exist_ok=True)
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            _install(folder)
    except OSError as error:
        fix = "free some disk space, or make the folder writable"
        return f"cannot write to {root}: {error.strerror}; {fix}"
    sys.path.append(folder)
    from spmd_supervisor.host import agent

    _say(READY)
    return agent.serve(root)


if __name__ == "__main__":
    _say(PROBLEM + _boot(sys.argv[1]))
