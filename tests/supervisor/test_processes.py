"""Signals, orphans and output."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

from spmd_supervisor.command import processes
from spmd_supervisor.protocol import wire
from spmd_supervisor.protocol.wire import IDLE, RUN, STOP
from tests.jobs import eventually, is_alive, script

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can adopt orphans")

SAVES_ON_SIGTERM = script("""
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"])
    def save(*_):
        touch("saving")
        until("saved")
        print("worker alive:", worker.poll() is None)
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    touch("up")
    forever()
""")


@linux_only
@pytest.mark.parametrize("ending", ["sys.exit(0)", "forever()"])
def test_nothing_is_left_of_an_attempt_even_what_hides_and_holds_the_pipes(supervise, ending):
    supervised = supervise(
        script(f"""
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork() == 0:
                os.setsid()
                if os.fork() == 0:
                    open("orphan", "w").write(str(os.getpid()))
                    touch("up")
                    forever()
                os._exit(0)
            until("up")
            {ending}
        """)
    )
    supervised.order(RUN)
    supervised.wrote("up")
    if ending == "forever()":
        supervised.order(STOP, grace_seconds=0.2)
    report = supervised.report(attempt=0, state=IDLE)
    assert (report.succeeded, report.failure) == (ending != "forever()", None)
    assert not is_alive((supervised.folder / "orphan").read_text())


@linux_only
def test_orphans_are_reaped_while_the_command_runs(supervise):
    supervised = supervise(["sh", "-c", "(true &); (true &); touch up; exec sleep 1000"])
    supervised.order(RUN)
    supervised.wrote("up")
    eventually(lambda: len(processes.descendants(supervised.process.pid, processes.parents())) == 1)


@pytest.mark.parametrize("wrapped", [False, True], ids=["directly", "under a shell"])
def test_a_planned_stop_lets_the_script_save_with_its_workers_and_is_no_success(supervise, wrapped):
    shell = ["sh", "-c", f"{shlex.join(SAVES_ON_SIGTERM)}; echo after"]
    supervised = supervise(shell if wrapped else SAVES_ON_SIGTERM)
    supervised.order(RUN)
    supervised.wrote("up")
    supervised.order(STOP, grace_seconds=1000)
    supervised.wrote("saving")
    supervised.report(state=wire.STOPPING)
    (supervised.folder / "saved").touch()
    report = supervised.report(state=IDLE)
    assert (report.succeeded, report.failure) == (False, None)
    assert supervised.log() == "worker alive: True\n"


def test_a_later_order_shortens_the_grace_period(supervise):
    supervised = supervise(SAVES_ON_SIGTERM)
    supervised.order(RUN)
    supervised.wrote("up")
    supervised.order(STOP, grace_seconds=100_000)
    supervised.wrote("saving")
    supervised.order(STOP, grace_seconds=0)
    assert supervised.report(attempt=0, state=IDLE).failure is None


def test_sigterm_is_reported_and_forwarded_and_keeps_the_commands_status(supervise):
    supervised = supervise(SAVES_ON_SIGTERM)
    supervised.order(RUN)
    supervised.wrote("up")
    supervised.process.terminate()
    supervised.report(terminating=True)
    (supervised.folder / "saved").touch()
    assert not supervised.report(state=IDLE).succeeded
    assert supervised.process.wait() == 0


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2"])
def test_other_signals_are_forwarded(supervise, name):
    body = f"signal.signal(signal.{name}, lambda *_: touch('got')); touch('up'); until('got')"
    supervised = supervise(script(body))
    supervised.order(RUN)
    supervised.wrote("up")
    supervised.process.send_signal(getattr(signal, name))
    assert supervised.report(attempt=0, state=IDLE).succeeded


def test_output_passes_through_byte_for_byte(supervise, tmp_path):
    data = os.urandom(3_000_000).replace(b"\n", b"")
    (tmp_path / "data").write_bytes(data)
    with (tmp_path / "out").open("wb") as out:
        supervised = supervise(["sh", "-c", "cat data; exit 3"], stdout=out)
    failure = supervised.run_to_the_end(step_pattern=r"step (\d+)").failure
    supervised.order(wire.EXIT)
    supervised.process.wait()
    assert (tmp_path / "out").read_bytes() == data
    assert (failure.summary, len(failure.detail) <= wire.MAX_DETAIL) == ("exit code 3", True)


def test_a_flood_that_nobody_reads_does_not_hold_up_a_stop(supervise):
    flood = script("os.write(1, b'x'); touch('up')\nwhile True: os.write(1, b'x' * 65536)")
    supervised = supervise(flood, stdout=subprocess.PIPE)
    supervised.order(RUN)
    supervised.wrote("up")
    supervised.report(lambda report: report.quiet_seconds > 0.3)
    supervised.order(STOP)
    assert supervised.report(state=IDLE).failure is None


def test_the_step_is_found_in_output_and_progress_bars(supervise):
    body = r"print('step 7 loss 2.5'); print('\rstep 1,200\rstep 1,201\r', end='', file=sys.stdout)"
    report = supervise(script(body)).run_to_the_end(step_pattern=r"^step ([\d,]+)")
    assert (report.step, report.source, report.advanced) == (1201, wire.PATTERN, True)


def test_a_line_on_the_other_stream_does_not_split_a_step(supervise):
    command = script("""
        for stream, words in [(1, "step "), (2, "99 warnings\\n"), (1, "2\\n")]:
            os.write(stream, words.encode())
            while not open("log").read().endswith(words): time.sleep(0.01)
    """)
    assert supervise(command).run_to_the_end(step_pattern=r"step (\d+)").step == 2


def test_the_processes_of_a_host_do_not_split_each_others_lines_or_steps(supervise):
    command = script("""
        for step in range(3000): print("step", step, "of process", host)
    """)
    supervised = supervise(command, processes=2)
    assert supervised.run_to_the_end(step_pattern=r"step (\d+)").step == 2999
    lines = [f"step {step} of process {process}" for step in range(3000) for process in (0, 1)]
    assert sorted(supervised.log().splitlines()) == sorted(lines)


def test_a_line_with_no_end_still_shows_when_a_host_has_several_processes(supervise):
    command = script("""
        if host == 0:
            while "." not in open("log").read(): print(end="."); time.sleep(0.05)
            print(end="last words"); os._exit(3)
    """)
    assert supervise(command, processes=2).run_to_the_end().failure.detail.endswith(".last words")


def test_a_burst_of_long_lines_does_not_cost_an_ordinary_pattern_its_place(supervise):
    body = "print(('x' * 4000 + '\\n') * 60 + 'step 1\\nstep 2')"
    report = supervise(script(body)).run_to_the_end(step_pattern=r".*step (\d+)")
    assert (report.step, report.notice) == (2, "")


def test_output_counts_as_progress_again_once_the_pattern_is_taken_away(supervise):
    supervised = supervise(script("print('step 1'); forever()"))
    supervised.order(RUN, step_pattern=r"step (\d+)")
    supervised.report(source=wire.PATTERN)
    supervised.order(RUN)
    assert supervised.report(source=wire.OUTPUT).step == 1


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("(a+)+$", "is too slow"), ("(", "missing )"), ("(?a)(?u)", "flags are incompatible")],
)
def test_a_bad_or_slow_pattern_is_given_up_and_named(supervise, pattern, words):
    supervised = supervise(script("print('a' * 200 + '!'); until('go')"))
    supervised.order(RUN, step_pattern=pattern)
    assert words in supervised.report(lambda report: report.notice).notice
    (supervised.folder / "go").touch()
    assert supervised.report(state=IDLE).succeeded


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [(["absent"], 127, "'absent' was not found"), (["/"], 126, "Permission denied")],
)
def test_a_command_that_cannot_run_is_named(supervise, command, code, words):
    failure = supervise(command).run_to_the_end().failure
    assert (failure.reason, failure.exit_code) == (wire.CANNOT_RUN, code)
    assert words in failure.summary


def test_a_script_with_windows_line_endings_is_not_said_to_be_missing(supervise, tmp_path):
    (program := tmp_path / "train.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    program.chmod(0o755)
    assert "Windows line ending" in supervise([str(program)]).run_to_the_end().failure.summary
