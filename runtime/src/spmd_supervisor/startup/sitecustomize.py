"""Python runs this at start-up, since the supervisor puts this folder first on PYTHONPATH.

It installs the hook, then runs the `sitecustomize` that it hides, if there is one.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(spec: importlib.machinery.ModuleSpec) -> None:
    assert spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _install_hook() -> None:
    # By path and under another name: the image may hold another release of the same package.
    package = os.path.join(os.path.dirname(_HERE), "__init__.py")
    spec = importlib.util.spec_from_file_location("_spmd_supervisor", package)
    assert spec is not None
    _load(spec)
    importlib.import_module("_spmd_supervisor.hook").install()


def _run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        _load(spec)


_IS_A_STANDBY = "SPMD_STANDBY_FD" in os.environ
try:
    _install_hook()
except Exception as error:
    if _IS_A_STANDBY:  # Only the hook holds it back from running the script.
        os._exit(1)
    sys.stderr.write("spmdjob: the start-up hook is off in this process: " + repr(error) + "\n")
_run_hidden_sitecustomize()
