"""The decisions about standbys that need no process."""

import math

import pytest

from spmd_supervisor.command.standby import commands, room
from spmd_supervisor.hook.standby.guard import last_setting_line
from spmd_supervisor.joining.memory import Room

MB = 10**6


@pytest.mark.parametrize(
    "command",
    [
        ["python", "train.py", "a|b"],
        ["/opt/env/bin/python3.12", "-u", "-m", "train"],
        ["env", "A=1", "python", "-WError", "-X", "IES", "train.py", "-I"],
        ["sh", "-c", 'python "$CODE/train.py" -E $MORE'],
        ["sh", "-c", "python train.py"],
        ["/bin/bash", "-e", "-c", "cd \"$HOME/code\" && A=1 exec python3 -m train --mesh '[1, *]'"],
        ["bash", "-euo", "pipefail", "-c", 'python train.py "$@" ${EXTRA:-x} 2>&1', "--", "a"],
        ["bash", "-c", "set -euo pipefail\n# a > b\nexport A=1 B\nulimit -n 9\npython a \\\n b;\n"],
    ],
)
def test_commands_that_do_nothing_before_or_after_python_may_start_early(command):
    seen = commands.see_through(command, {})
    assert ("python" in seen.python, seen.obstacle) == (True, "")


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("pip install x && python train.py", "'pip'"),
        ("source env.sh; python train.py", "'source'"),
        ("python train.py && touch done", "'python'"),
        ("python prepare.py\npython train.py", "'python'"),
        ("python train.py | tee log", "| tee log"),
        ("python train.py || true", "|| true"),
        ("python train.py > log", "> log"),
        ("python train.py &", "&"),
        ("python train.py data/*", "*"),
        ("python train.py $(date)", "$(date)"),
        ('python train.py "`date`"', "`date`"),
        ('A="$(cat f)" python train.py', "$(cat f)"),
        ("python train.py $RANDOM", "$RANDOM"),
        ("python train.py ${A:-$(date)}", "${A:-"),
        ("set -x; python train.py", "'set'"),
        ("A=1 touch f; python train.py", "'A=1'"),
        ("timeout 9 python train.py", "'timeout'"),
        ("python 'train.py", "'train.py"),
        ("", "''"),
        ("python -W ignore -uE train.py", "-uE"),
        ("python '-S' -m train", "-S"),
        ("python $OPTIONS train.py", "$OPTIONS"),
        ('python a "' + "$A_LONG_NAME/" * 40 + '$(date)"', "$A_LONG_NAME"),
    ],
)
def test_any_other_shell_command_starts_cold_and_the_reason_points_at_the_cause(script, named):
    seen = commands.see_through(["sh", "-c", script], {})
    assert seen.python == ""
    assert named in seen.obstacle


@pytest.mark.parametrize(
    ("command", "env"),
    [
        (["bash", "run.sh"], {}),
        (["bash", "run.sh", "-c", "python train.py"], {}),
        (["bash", "-lc", "python train.py"], {}),
        (["bash", "-c", "python train.py"], {"BASH_ENV": "rc"}),
        (["torchrun", "train.py"], {}),
        (["sh"], {}),
    ],
)
def test_so_does_a_launcher_or_a_shell_that_reads_a_file(command, env):
    assert command[0] in commands.see_through(command, env).obstacle


def test_only_our_own_variables_and_pythons_own_arguments_can_be_given_late():
    def obstacle(command, name, later_command=None):
        later = later_command or command, {name: "new"}
        return commands.release((command, {name: "old"}), later).obstacle

    direct, shell = ["python", "a.py", "old"], ["sh", "-c", "python a.py $SPMD_COORDINATOR"]
    assert obstacle(direct, "SPMD_COORDINATOR", ["python", "a.py", "new"]) == ""
    assert obstacle(shell, "SPMD_DISTRUST_SNAPSHOTS") == ""
    assert "MASTER_ADDR is not known until" in obstacle(direct, "MASTER_ADDR")
    assert "SPMD_COORDINATOR is not known until" in obstacle(shell, "SPMD_COORDINATOR")
    assert "not the same" in obstacle(shell, "SPMD_ATTEMPT", ["sh", "-c", "python a.py new"])
    gone = commands.release((direct, {"SPMD_A": "1"}), (direct, {}))
    assert gone.variables == {"SPMD_A": None}


@pytest.mark.parametrize(
    ("script", "changed", "line"),
    [
        ("x = os.environ['A']\ny = os.environ.get('B')\nimport jax", [], 0),
        ("x = 1\nos.environ['A'] += ' b'\nimport jax", ["A"], 2),
        ("environ.update(A='1')\nif x:\n  del os.environ['B']\nimport jax", ["A"], 3),
        ("import jax\n\n\n\nos.environ['A'] = '1'", [], 0),
        ("os.environ['A'] = '1'\nload_dotenv()\nimport jax", ["A", "B"], math.inf),
        ("def f():\n  os.environ.setdefault('A', '1')\nimport jax", [], math.inf),
    ],
)
def test_the_last_line_that_may_set_a_variable_before_the_import(script, changed, line):
    before = script.splitlines().index("import jax") + 1
    assert last_setting_line(script, before, changed) == line


def test_a_standby_needs_more_memory_to_start_than_to_stay_and_is_watched_closely_near_the_edge():
    def state(free, limit):
        now = Room(free * MB, limit * MB)
        return [not room.shortage(now, to_start=to_start) for to_start in (True, False)]

    assert [state(free, 1000) for free in (512, 511, 255)] == [[1, 1], [0, 1], [0, 0]]
    assert [state(free, 10_000) for free in (2256, 2000, 1999)] == [[1, 1], [0, 1], [0, 0]]
    assert state(8256, 400_000) == [1, 1]
    short = room.shortage(Room(100 * MB, 1000 * MB), to_start=False)
    assert short == "only 100 of 1000 MB of memory was free, and a standby needs 256 MB"
    pauses = [room.seconds_until_short(Room(free * MB, 10_000 * MB)) for free in (2001, 7000)]
    assert pauses == [0.02, 0.5]
