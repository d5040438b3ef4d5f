"""Starting a job over ssh, against the loops that people write, on hosts with a real sshd."""

import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks._table import head, ratio, row, seconds
from tests.jobs import env, manifest
from tests.sshhosts import JAX_PYTHON, RSYNC, Rig, obstacle
from tests.testcluster.layout import ROOT

MEASURES = ("2", "16")
_REPEATS = {2: 7, 16: 3}
_STARTS = ("First", "After an edit")


def main(*measures: str) -> None:
    if reason := obstacle():
        print(f"Skipped: {reason}.")
        return
    with tempfile.TemporaryDirectory() as folder:
        files = [path for path in _write_code(Path(folder)).rglob("*") if path.is_file()]
        size = sum(path.stat().st_size for path in files)
    print(f"The code is {len(files)} files, and {size / 1e6:.1f} MB.\n")
    # It fills the page cache, and writes the command's bytecode.
    _two_starts(_spmdjob, 1)
    head("Hosts", "Start", "By", "To the first line", "Ratio", "To the first step", "Ratio")
    for hosts in map(int, measures or MEASURES):
        _compare(hosts)


def _compare(hosts: int) -> None:
    contenders = {"rsync, then ssh": _rsync_loop, "tar into ssh": _tar_loop, "spmdjob": _spmdjob}
    taken: dict[str, list[list[tuple[float, float]]]] = {name: [] for name in contenders}
    for _ in range(_REPEATS[hosts]):
        for name, contender in contenders.items():
            taken[name].append(_two_starts(contender, hosts))
    for edition, start in enumerate(_STARTS):
        medians = {
            name: [statistics.median(run[edition][mark] for run in runs) for mark in (0, 1)]
            for name, runs in taken.items()
        }
        for name, times in medians.items():
            pairs = zip(times, medians["rsync, then ssh"], strict=True)
            cells = [cell for own, loop in pairs for cell in (seconds(own), ratio(own, loop))]
            row(hosts, start, name, *cells)


def _two_starts(contender: Callable[[Rig], list[str]], hosts: int) -> list[tuple[float, float]]:
    """On new hosts, and again after an edit: the seconds until the last host's two marks."""
    with Rig(hosts) as rig:
        # Without it, plain JAX on CPUs would tell its peers to come to 127.0.1.1.
        for host in rig.hosts:
            host.resolve_own_name()
        code, command, taken = _write_code(rig.laptop.home), contender(rig), []
        for edition in range(len(_STARTS)):
            if edition:
                text = (code / "train.py").read_text()
                (code / "train.py").write_text(text.replace("EDITION = 0", "EDITION = 1  # new"))
            launched = time.time()
            result = rig.laptop.run(*command, cwd=code)
            notes = [path.read_text().split() for path in rig.shared.glob(f"{edition}.*")]
            if result.returncode or len(notes) != hosts:
                raise RuntimeError(f"{command} failed:\n{result.stdout}{result.stderr}")
            began, stepped = (max(float(note[mark]) for note in notes) for mark in (0, 1))
            taken.append((began - launched, stepped - launched))
        return taken


def _write_code(parent: Path) -> Path:
    """The script, beside this project's own sources, which stand for a research code base."""
    code = parent / "code"
    for part in ("operator", "runtime"):
        shutil.copytree(ROOT / part, code / part, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(Path(__file__).with_name("_ssh_start_host.py"), code / "train.py")
    return code


def _variables(rig: Rig) -> dict[str, str]:
    return {"JAX_PLATFORMS": "cpu", "NOTES": str(rig.shared)}


def _spmdjob(rig: Rig) -> list[str]:
    job = rig.laptop.home / "job.yaml"
    job.write_text(json.dumps(manifest(hosts=len(rig.hosts), env=env(**_variables(rig)))))
    flags = ["--ssh", rig.names, "--python", str(JAX_PYTHON), "--code", ".", "--replace"]
    return ["spmdjob", "run", str(job), *flags]


def _rsync_loop(rig: Rig) -> list[str]:
    copy = f"{RSYNC} -az --rsync-path={RSYNC} ./ $host:code/"
    return _loop(rig, f'{copy} && ssh $host "cd code && $train"')


def _tar_loop(rig: Rig) -> list[str]:
    return _loop(rig, 'tar c . | ssh $host "mkdir -p code && cd code && tar x && $train"')


def _loop(rig: Rig, for_one_host: str) -> list[str]:
    variables = _variables(rig) | {
        "JAX_COORDINATOR_ADDRESS": f"{rig.hosts[0].address}:8600",
        "JAX_NUM_PROCESSES": str(len(rig.hosts)),
        "JAX_PROCESS_ID": "${host#vm}",
    }
    words = " ".join(f"{name}={value}" for name, value in variables.items())
    script = f"""
        for host in {rig.names.replace(",", " ")}; do
            train="{words} {JAX_PYTHON} train.py"
            ({for_one_host}) &
        done
        wait
    """
    return ["sh", "-c", script]
