"""Whether libtpu is here, to describe TPUs and compile for them."""

import importlib.util


def obstacle():
    """Why it is not, or None."""
    if importlib.util.find_spec("libtpu") is None:
        return "libtpu is not installed; `make env` installs it, on x86-64 Linux"
    return None
