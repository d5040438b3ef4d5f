"""A restart from a standby must equal a fresh start, or else be one and say why."""

import os
import signal
import sys
from pathlib import Path

import pytest

from spmd_supervisor.command import processes
from spmd_supervisor.protocol import wire
from tests.jobs import eventually
from tests.supervisor.conftest import PYTHONS
from tests.supervisor.standbys import READY, TRAINS, Attempts, named, write

PYTHON = sys.executable
EVERYTHING = """
    import json, logging, os, signal, sys, warnings
    early = sorted(name for name in sys.modules if name.startswith(("jax", "numpy", "spmd.")))
    os.environ["JAX_ENABLE_X64"] = "1"
    logging.basicConfig(format="own format: %(message)s")
    print("to output"), print("to errors", file=sys.stderr)
    import opt_einsum
    import numpy
    before_jax = "jax" in sys.modules
    import jax
    before_utils = hasattr(jax.experimental, "multihost_utils")
    from jax.experimental import multihost_utils
    import model
    logging.warning("logged")
    threads = list(map(int, os.listdir("/proc/self/task")))
    own = ("SPMD_", "JAX_COORDINATOR")
    print("seen", json.dumps({
        "modules": [early, before_jax, before_utils, multihost_utils.__name__ in sys.modules],
        "main": [__name__, __file__, __spec__ and __spec__.name, __package__, sorted(globals())],
        "frames": [frame.filename for frame in __import__("traceback").extract_stack()],
        "process": [sys.argv, sys.path, os.getcwd(), str(sys.flags)],
        "name": open("/proc/self/comm").read(),
        "variables": {k: v for k, v in os.environ.items() if not k.startswith(own)},
        "names": sorted(os.environ),
        "signals": [str(signal.getsignal(number)) for number in range(1, 32)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "files": len(os.listdir("/proc/self/fd")),
        "priority": sorted({(os.sched_getscheduler(t), os.getpriority(0, t)) for t in threads}),
        "oom score": open("/proc/self/oom_score_adj").read(),
        "watchers": [str(sys.getprofile()), str(warnings.filters), str(warnings.showwarning)[:22]],
        "result": [model.SCALE, str(jax.numpy.ones(1).dtype)],
    }))
    print("attempt", os.environ["SPMD_ATTEMPT"], os.environ["SPMD_COORDINATOR"], os.getpid())
"""


@pytest.fixture
def attempts(supervise, tmp_path):
    def start(script, command=(PYTHON, "train.py"), **options):
        if script:
            write(tmp_path / "train.py", script, TRAINS)
        made = Attempts(supervise, tmp_path, list(command), **options)
        assert made.start().failure is None, made.output
        return made

    return start


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        [PYTHON, "-X", "utf8", "code/train.py", "two words", "$HOME"],
        ["sh", "-ec", f'cd code && export A="$HOME/a"\nB=1 {PYTHON} -m train "$A" 2>&1'],
    ],
    ids=["script", "module behind a shell"],
)
def test_a_warm_start_sees_all_that_a_cold_one_sees(attempts, tmp_path, command):
    write(tmp_path / "code/train.py", EVERYTHING, TRAINS)
    write(tmp_path / "code/model.py", "import jax.numpy\nSCALE = 1")
    job = attempts("", command)
    (standby,) = job.standbys()
    assert "jaxlib" in Path(f"/proc/{standby}/maps").read_text()
    assert job.output.count("to output") == 1

    write(tmp_path / "code/model.py", "import jax.numpy\nSCALE = 22")
    report = job.start()
    assert (report.warm, report.why_cold) == (True, "")
    assert f"attempt 1 127.0.0.1:2 {standby}" in job.output
    eventually(lambda: "own format: logged" in job.output)
    warm, warm_output = job.seen(), job.output

    assert not job.start(standby=False).warm
    eventually(lambda: "own format: logged" in job.output)
    assert warm == job.seen()
    assert warm["result"] == [22, "float64"]

    def lines(output):
        return [line for line in output.splitlines() if not line.startswith("attempt")]

    assert lines(warm_output) == lines(job.output)
    assert named(job.host.process.pid, READY) == []


@pytest.mark.slow
def test_a_variable_that_changes_before_the_import_is_honoured_and_nothing_runs_twice(attempts):
    job = attempts("""
        import os
        os.environ["JAX_ENABLE_X64"] = os.environ["SPMD_ATTEMPT"]
        open("starts", "a", buffering=1).write("once\\n")
        import jax
        print("x64", jax.config.jax_enable_x64)
    """)
    report = job.restart()
    assert "x64 True" in job.output
    assert not report.warm
    assert report.why_cold.startswith("JAX_ENABLE_X64 is not as it was when the last attempt")
    assert (job.host.folder / "starts").read_text() == "once\n" * 2


SOMETIMES = 'if os.environ["SPMD_ATTEMPT"] != "0": os.environ["SET"] = "now"'


@pytest.mark.parametrize(
    ("first_lines", "edited", "why"),
    [
        (f'print("top")\n{SOMETIMES}', None, "calls print() at line 2 before it imports numpy"),
        (f'def set_up():\n {SOMETIMES}\nprint("top")\nset_up()', None, "calls print() at line 4"),
        ('print("top")', f'print("top")\n{SOMETIMES}', "train.py has changed; move that call"),
        ('print("top")\nimport settings', None, "calls print()"),
    ],
    ids=["conditional", "in a function", "edited in", "in another module"],
)
def test_what_a_script_prints_before_it_sets_a_variable_is_printed_once(
    attempts, tmp_path, first_lines, edited, why
):
    script = "import os\n{}\nimport numpy\nprint('set', os.environ.get('SET'))\n"
    write(tmp_path / "settings.py", f"import os\nos.environ['SET'] = 'then'\n{SOMETIMES}")
    job = attempts(script.format(first_lines))
    edit = script.format(edited or first_lines)
    report = job.restart(lambda: edited and write(tmp_path / "train.py", edit, TRAINS))
    assert job.output.splitlines()[:2] == ["top", "set now"]
    assert not report.warm
    assert why in report.why_cold


def test_a_file_that_is_made_before_a_variable_may_be_set_is_made_once(attempts):
    job = attempts("""
        import os
        def main():
            os.environ["A"] = "1"
            with open("run" + os.environ["SPMD_ATTEMPT"], "x") as file: file.write("once")
            import numpy
        main()
    """)
    report = job.restart()
    assert report.failure is None
    assert "calls open()" in report.why_cold


def test_a_change_that_nothing_foretold_ends_the_attempt_and_the_hosts_standbys(attempts, tmp_path):
    write(tmp_path / "settings.py", f"import os\n{SOMETIMES}")
    job = attempts("import os, settings, numpy\nprint('set', os.environ.get('SET'))")
    failure = job.restart().failure
    assert (failure.reason, job.output) == (wire.INTERRUPTED, "")
    assert "because SET is not as it was" in failure.summary
    for _ in range(2):
        assert "an earlier standby had to end its attempt" in job.start().why_cold
        assert "set now" in job.output


def test_an_edited_script_runs_warm_with_the_arguments_of_its_own_attempt(attempts, tmp_path):
    job = attempts("import numpy", [PYTHON, "train.py", "$(SPMD_COORDINATOR)", "last"])
    edited = "import sys, numpy\nprint('edited', *sys.argv, sys.orig_argv[-2])"
    assert job.restart(lambda: write(tmp_path / "train.py", edited, TRAINS)).warm
    assert "edited train.py 127.0.0.1:2 last 127.0.0.1:2" in job.output


def test_a_users_modules_never_run_in_a_standby_even_if_installed(attempts, tmp_path):
    note = "open('runs', 'a').write(__name__ + ' ')\n"
    write(tmp_path / "site-packages/installed.py", note + "import numpy")
    write(tmp_path / "own.py", note)
    write(tmp_path / "datasets.py", note + "import numpy")  # It only has a library's name.
    path = {"PYTHONPATH": str(tmp_path / "site-packages")}
    job = attempts("import own, datasets, installed", env=path)
    job.standbys()
    assert (tmp_path / "runs").read_text() == "own datasets installed "
    assert job.start().warm
    assert (tmp_path / "runs").read_text() == "own datasets installed " * 2


def test_nor_does_one_that_a_library_imports(attempts, tmp_path):
    write(tmp_path / "own.py", "open('runs', 'a').write('once ')")
    job = attempts("import einops", env=library(tmp_path, "import own"))
    assert "own.py, which is not an installed file" in job.restart().why_cold
    assert (tmp_path / "runs").read_text() == "once " * 2


def test_every_restart_finds_all_its_libraries_loaded(attempts, tmp_path):
    """Here, one in a namespace package, and one that the script imports before the library does."""
    note = "import os, numpy\nLOADED_AS = open('/proc/self/comm').read().strip()\n"
    write(tmp_path / "site-packages/helper.py", note)
    write(tmp_path / "site-packages/haiku/inner.py", note + "import helper")
    script = """
        import os, helper
        os.environ["A"] = "1"
        import haiku.inner
        print(helper.LOADED_AS, haiku.inner.LOADED_AS)
    """
    job = attempts(script, env={"PYTHONPATH": str(tmp_path / "site-packages")})
    for _ in range(3):
        assert job.restart().warm
        assert job.output.startswith("spmd-preloading spmd-preloading\n")


def library(tmp_path, text):
    """One that a standby knows by its name."""
    write(tmp_path / "site-packages/einops/__init__.py", text)
    return {"PYTHONPATH": str(tmp_path / "site-packages")}


@pytest.mark.parametrize("python", PYTHONS.values(), ids=PYTHONS)
def test_what_a_library_says_and_sets_on_import_happens_at_the_scripts_import(
    attempts, tmp_path, python
):
    noisy = """
        import logging, os, warnings
        print("hello")
        warnings.warn("heard"), warnings.warn("filtered")
        warnings.warn("for the importer", DeprecationWarning, stacklevel=2)
        logging.basicConfig(format="the library's: %(message)s")
        os.environ["BY_LIBRARY"] = "set"
    """
    script = """
        import logging, os, sys, warnings
        os.dup2(1, 2)
        warnings.filterwarnings("ignore", "filtered")
        logging.basicConfig(format="the script's: %(message)s")
        print("before", os.environ.get("BY_LIBRARY"))
        import einops
        logging.warning("after %s", os.environ["BY_LIBRARY"])
    """
    job = attempts(script, [python, "train.py"], python=python, env=library(tmp_path, noisy))
    job.standbys()
    cold = job.output
    assert cold.count("hello") == 1
    assert "train.py:7: DeprecationWarning: for the importer" in cold
    assert job.start().warm
    assert job.output == cold


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ("site-packages/einops/__init__.py", "einops/__init__.py has changed"),
        ("site-packages/optional.py", "site-packages has changed"),
        ("optional.py", "optional.py takes the place of a module"),
        ("colorsys.py", "colorsys.py takes the place of a module"),
    ],
)
def test_a_file_that_would_change_an_import_makes_the_start_cold(attempts, tmp_path, change, why):
    env = library(tmp_path, "import colorsys\ntry: import optional\nexcept ImportError: pass")
    job = attempts("import einops", env=env)
    report = job.restart(lambda: write(tmp_path / change, "print('the new file')"))
    assert job.output.count("the new file") == 1
    assert not report.warm
    assert why in report.why_cold


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("os.putenv('OMP_NUM_THREADS', '1')", "train.py calls putenv()"),
        ("sys.stderr = sys.stdout", "replaces sys.stdout or sys.stderr before it imports numpy"),
        (
            "import importlib.util as u; s = u.find_spec('numpy')"
            "\ns.loader = u.LazyLoader(s.loader)"
            "\nsys.modules['numpy'] = m = u.module_from_spec(s); s.loader.exec_module(m); m.ones",
            "loads numpy lazily",
        ),
    ],
    ids=["putenv", "streams", "lazy"],
)
def test_so_does_a_setting_that_a_standby_cannot_copy(attempts, line, why):
    assert why in attempts(f"import os, sys\n{line}\nimport numpy").restart().why_cold


def test_a_working_folder_that_has_been_replaced_is_entered_afresh(attempts, tmp_path):
    for release in ("old", "new"):
        write(tmp_path / release / "train.py", f"import numpy\nprint({release!r})", TRAINS)
    link = tmp_path / "current"
    link.symlink_to("old")
    job = attempts("", ["sh", "-c", f"cd current && exec {PYTHON} train.py"])
    report = job.restart(lambda: (link.unlink(), link.symlink_to("new")))
    assert job.output.startswith("new")
    assert "current has been replaced" in report.why_cold


@pytest.mark.slow
def test_a_standby_opens_no_device_and_a_late_import_sees_a_late_variable(attempts, tmp_path):
    env = library(tmp_path, "import os\nMODE = os.environ['MODE']")
    asks = "import jax\njax.devices()\nopen('asked', 'a').write('once ')"
    write(tmp_path / "site-packages/chex/__init__.py", asks)
    script = """
        import os, jax
        jax.devices()
        os.environ["UNREAD"], os.environ["MODE"] = str(os.getpid()), open("mode").read()
        import scipy.special, einops, chex
        print("mode", einops.MODE)
    """
    write(tmp_path / "mode", "old")
    job = attempts(script, env=env)
    (standby,) = job.standbys()
    assert (tmp_path / "asked").read_text() == "once "
    assert "scipy/special" in Path(f"/proc/{standby}/maps").read_text()
    assert job.start().warm
    assert "MODE is not as it was" in job.restart(lambda: write(tmp_path / "mode", "new")).why_cold
    assert "mode" not in job.output
    job.start()
    assert "mode new" in job.output


def test_a_script_that_shows_no_steps_gets_one_with_all_that_it_has_imported(supervise, tmp_path):
    write(tmp_path / "site-packages/torch.py", "")
    env = library(tmp_path, "import os\nopen('loaded', 'a').write(f'{os.getpid()} ')")
    waits = (
        "import torch, os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\nimport einops"
    )
    write(tmp_path / "train.py", waits, TRAINS)
    host = supervise([PYTHON, "train.py"], env=env)
    host.order(wire.RUN, standby=True)
    (first,) = eventually(lambda: named(host.process.pid, READY))
    (tmp_path / "go").touch()
    (second,) = eventually(lambda: set(named(host.process.pid, READY)) - {first})
    assert (tmp_path / "loaded").read_text().split()[1:] == [str(second)]


def test_a_standby_that_dies_costs_nothing(attempts):
    job = attempts("import numpy")
    (standby,) = job.standbys()
    os.kill(standby, signal.SIGKILL)
    eventually(lambda: standby not in processes.parents())
    later = job.host.report().running_seconds + 0.2
    assert job.host.report(lambda report: report.running_seconds > later).failure is None
    assert job.start().why_cold == "the standby had died"
    assert job.restart().warm


def test_one_that_is_released_while_it_loads_finishes_at_full_priority(attempts, tmp_path):
    slow = """
        import os, time
        while open("/proc/self/comm").read() == "spmd-preloading\\n" and not os.path.exists("go"):
            time.sleep(0.01)
    """
    script = "import os, einops\nprint('policy', os.sched_getscheduler(0))"
    job = attempts(script, env=library(tmp_path, slow))
    (loading,) = eventually(lambda: named(job.host.process.pid, "spmd-preloading"))
    eventually(lambda: os.sched_getscheduler(loading) in (os.SCHED_IDLE, os.SCHED_BATCH))
    assert Path(f"/proc/{loading}/oom_score_adj").read_text() == "1000\n"
    job.stop()
    job.host.order(wire.RUN, 1, standby=True)
    assert job.host.report(attempt=1, state=wire.RUNNING).warm
    assert os.sched_getscheduler(loading) == os.SCHED_OTHER
    (tmp_path / "go").touch()
    eventually(lambda: job.output.count(f"policy {os.SCHED_OTHER}") == 2)


def test_signals_and_failures_reach_and_leave_a_warm_process_as_any_other(attempts):
    script = """
        import os, signal, numpy
        def fail(*args): raise ValueError("process " + os.environ["SPMD_PROCESS_ID"])
        signal.signal(signal.SIGUSR1, lambda *args: os.write(1, b"signalled"))
        signal.signal(signal.SIGUSR2, fail)
    """
    job = attempts(script, processes=2)
    job.standbys(2)
    assert job.start().warm
    standbys = job.standbys(2)
    eventually(lambda: job.output.count("step 1") == 2)
    job.host.process.send_signal(signal.SIGUSR1)
    eventually(lambda: job.output.count("signalled") == 2)
    job.host.process.send_signal(signal.SIGUSR2)
    failure = job.host.report(attempt=1, state=wire.IDLE).failure
    assert failure.summary in ("ValueError: process 0", "ValueError: process 1")
    assert "standby" not in failure.detail
    assert job.standbys(2) == standbys

    job.host.order(wire.EXIT, 1)
    job.host.process.wait(60)
    assert not processes.parents().keys() & standbys


def test_a_standby_ends_with_a_supervisor_that_is_killed(attempts):
    job = attempts("import numpy")
    (standby,) = job.standbys()
    others = processes.descendants(job.host.process.pid, processes.parents()) - {standby}
    processes.send([job.host.process.pid, *others], signal.SIGKILL)
    status = Path(f"/proc/{standby}/status")
    eventually(lambda: not status.exists() or "zombie" in status.read_text())
    assert job.output.count("step 0") == 1


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["sh", "-c", f"echo ran >> log; {PYTHON} train.py"], "ahead of time, for '>> log;"),
        (["./python", "train.py"], "python is a script, which must not be run ahead of time"),
        ([PYTHON, "-uI", "train.py"], "with -uI, Python may run without the start-up hook"),
        ([PYTHON, "launch.py"], "starts another program"),
    ],
    ids=["shell", "wrapper", "no hook", "launcher"],
)
def test_a_command_that_cannot_be_held_back_is_never_started_early(
    attempts, tmp_path, command, why
):
    write(tmp_path / "python", f'#!/bin/sh\nexec {PYTHON} "$@"')
    (tmp_path / "python").chmod(0o755)
    write(
        tmp_path / "launch.py",
        "import os, sys\nos.execv(sys.executable, [sys.executable, 'train.py'])",
    )
    job = attempts("import numpy\nopen('runs', 'a').write('once ')", command)
    assert why in job.start().why_cold
    assert (tmp_path / "runs").read_text() == "once " * 2
