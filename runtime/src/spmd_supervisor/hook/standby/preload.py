"""Repeats a recorded import in a standby, and learns what its result depends on."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .. import imports
from . import libraries, record
from .traces import Traces

_DEVICES = ("/dev/accel", "/dev/vfio", "/dev/nvidia")
# These go through every variable without caring for any.
_COPYING = ("copy", "__iter__")


class Loaded:
    def __init__(self, planned: record.Import) -> None:
        self.planned, self.name, self.native = planned, planned.name, planned.native
        self.variables = dict(os.environ)
        # By the package that read them.
        self.reads: dict[str, dict[str, str | None]] = {}
        # The top-level names that it looked for, whether or not it found them.
        self.sought: set[str] = set()
        # Those that will be hidden.
        self.modules: dict[str, Any] = {}
        self.traces = Traces()


class Preloader:
    """`give_up` is told why the import under way cannot be kept. It is not an exception, which the
    library might catch. `rest` is called between modules."""

    def __init__(self, give_up: Callable[[str], NoReturn], rest: Callable[[], None]) -> None:
        self._give_up, self._rest = give_up, rest
        self._searching = False
        self.loaded: list[Loaded] = []

    def load(self, planned: record.Import) -> None:
        if planned.obstacle:
            self._give_up(planned.obstacle)
        record.apply(planned.variables)
        sys.path[:] = planned.path + [entry for one in self.loaded for entry in one.traces.path]
        before, handlers = set(sys.modules), _signal_handlers()
        self.loaded.append(one := Loaded(planned))
        try:
            os.chdir(planned.folder)
            with one.traces.watching(__name__), self._watching(one), self._without_devices():
                __import__(one.name)
        except BaseException as error:
            self._give_up(f"importing {one.name} ahead of the script raised {error!r}")
        if libraries.has_devices() or _has_a_device_open():
            self._refuse_a_device()
        if _signal_handlers() != handlers:
            self._give_up(f"importing {one.name} sets a signal handler")
        new = {name: module for name, module in list(sys.modules.items()) if name not in before}
        one.modules = {name: module for name, module in new.items() if not _stays_in_sight(name)}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """It finds nothing, but sees each module before that runs."""
        self._rest()
        if "." in name or self._searching:
            return
        one, self._searching = self.loaded[-1], True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        one.sought.add(name)
        file = spec.origin if spec is not None and spec.has_location else None
        # A library may write a module, and add its folder to the path.
        added = tuple(entry for entry in sys.path if entry not in one.planned.path)
        if file and not libraries.is_installed(file) and not file.startswith(added):
            self._give_up(f"importing {one.name} runs {file}, which is not an installed file")

    @contextlib.contextmanager
    def _watching(self, one: Loaded) -> Iterator[None]:
        kind = type(os.environ)
        get = kind.__getitem__

        def noted_get(environ: Any, name: Any) -> Any:
            frame = sys._getframe(1)
            if environ is os.environ and frame.f_code.co_name not in _COPYING:
                while frame.f_code.co_name != "<module>" and frame.f_back is not None:
                    frame = frame.f_back
                package = libraries.package_of(record.module_of(frame))
                one.reads.setdefault(package, {})[name] = one.variables.get(name)
            return get(environ, name)

        kind.__getitem__ = noted_get  # type: ignore[method-assign]
        sys.meta_path.insert(0, self)
        yield
        sys.meta_path.remove(self)
        kind.__getitem__ = get  # type: ignore[method-assign]

    @contextlib.contextmanager
    def _without_devices(self) -> Iterator[None]:
        """The running attempt holds them, and merely asking for a TPU could disturb it."""
        with contextlib.ExitStack() as stack:

            def bar_jax(bridge: Any) -> None:
                stack.callback(setattr, bridge, "_init_backend", bridge._init_backend)
                bridge._init_backend = lambda *args: self._refuse_a_device()

            if bridge := sys.modules.get("jax._src.xla_bridge"):
                bar_jax(bridge)
            stack.callback(
                sys.meta_path.remove, imports.after_import({"jax._src.xla_bridge": bar_jax})
            )
            # Only torch_xla's native code sees this, and only if it is asked for a device.
            if os.environ.get("PJRT_DEVICE", "CPU") != "CPU":
                os.putenv("PJRT_DEVICE", "CPU")
                stack.callback(lambda: os.putenv("PJRT_DEVICE", os.environ["PJRT_DEVICE"]))
            yield

    def _refuse_a_device(self) -> NoReturn:
        self._give_up(f"importing {self.loaded[-1].name} asks for a device")


def _stays_in_sight(name: str) -> bool:
    """The standard library, its other name for the script, and the hook."""
    package = libraries.package_of(name)
    file = libraries.file_of(sys.modules.get(package))
    is_ours = package in ("__mp_main__", libraries.package_of(__name__))
    return is_ours or package in sys.builtin_module_names or libraries.is_standard(file)


def _signal_handlers() -> list[object]:
    return [signal.getsignal(number) for number in sorted(signal.valid_signals())]


def _has_a_device_open() -> bool:
    paths = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return any(path.startswith(_DEVICES) for path in paths)
