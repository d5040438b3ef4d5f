"""The command line and the Python client, as the least account that a pipeline needs."""

import hashlib
import json
import os
import pty
import re
import select
import signal

import pytest

from spmdjob.cli.views import bars
from spmdjob.client import AlreadyExists, NotFound, Phase
from tests.cluster.client import Job
from tests.cluster.obedient import OBEDIENT, finished, running
from tests.jobs import eventually, manifest, script
from tests.testcluster import images

TRAIN = """\
import hashlib, os, time
from tools import words
host, attempt = int(os.environ["SPMD_PROCESS_ID"]), int(os.environ["SPMD_ATTEMPT"])
print(words.HELLO, os.environ["LR"], sorted(os.listdir()))
print("weights", hashlib.sha256(open("weights", "rb").read()).hexdigest())
print("host", host, "attempt", attempt)
open(f"/shared/{attempt}.{host}", "w").close()
while len(os.listdir("/shared")) < 3 * attempt + 3: time.sleep(0.05)
if attempt == 0:
    if host == 1: raise ValueError("a [bold]bad[/bold] ``` row")
    time.sleep(999)
print("no end of line", end="")
"""
ODD_ONE = """import itertools
print("attempt is", attempt)
def read_slowly():
    touch("up0.2")
    while True: time.sleep(1)
if (host, attempt) == (2, 0): read_slowly()"""
BAR = """
if attempt: print("done"); sys.exit()
print("first")
for percent in (10, 55):
    print(f"\\r{percent}%", end="")
    while not os.path.exists(str(percent)): time.sleep(0.05)
print("\\r100%", end="")
sys.exit(1)
"""


def lines_of(command):
    """What each host printed, from `logs --json`."""
    printed = {}
    for entry in map(json.loads, command.out.split("\n")[:-1]):
        for host in entry["hosts"]:
            printed.setdefault(host, []).append(entry["text"])
    return printed


def test_a_folder_is_sent_run_explained_and_deleted_with_its_job(spmdjob, namespace, tmp_path):
    code, weights = tmp_path / "code", os.urandom(3 * 2**20)
    (code / "tools").mkdir(parents=True)
    files = {"train.py": TRAIN, "tools/words.py": "HELLO = 'héllo'", ".gitignore": "*.log"}
    for name, text in (files | {"big.log": "x"}).items():
        (code / name).write_text(text)
    (code / "weights").write_bytes(weights)
    user = {"securityContext": {"runAsUser": 1234}, "workingDir": None}
    file = spmdjob.write(
        hosts=3, command=["python3", "train.py"], template=namespace.template(user)
    )

    run = spmdjob("run", file, "--code=code", "--set=env.LR=1e-4", "--summary=page.md", "--json")
    assert (run.json["status"]["phase"], run.json["status"]["restarts"]) == ("Succeeded", 1)
    assert "héllo 1e-4 ['.gitignore', 'tools', 'train.py', 'weights']" in run.err
    assert f"weights {hashlib.sha256(weights).hexdigest()}" in run.err
    assert "job-0-2     | host 2 attempt 1\n" in run.err
    assert "failed: ValueError: a [bold]bad[/bold] ``` row\n    Traceback" in run.err
    assert "\nattempt 1 started cold (" in run.err
    assert re.search(r"no end of line\n(attempt 1 started .*\n)?job succeeded in", run.err)
    assert "\x1b" not in run.err
    assert "after 1 restart" in (tmp_path / "page.md").read_text()

    again, waited, status, listed, culprit, second = (
        spmdjob.start("run", file),
        spmdjob.start("wait", "job", "--tail=1"),
        spmdjob.start("status", "job"),
        spmdjob.start("list", program=("kubectl", "spmdjob")),
        spmdjob.start("logs", "job", "--culprit", "--json"),
        spmdjob.start("logs", "job", "--attempt=1", "--host=0,job-0-2", "--json"),
    )
    assert "there is already a job job" in again.ends(2).err
    assert waited.ends(0).out == "job-0-[0-2] | no end of line\n"
    assert "      ValueError: a [bold]bad[/bold] ``` row" in status.ends(0).out
    assert listed.ends(0).out.splitlines()[1].split()[:3] == ["job", "Succeeded", "3xcpu"]
    ((host, lines),) = lines_of(culprit.ends(0)).items()
    # A container's log keeps the order within each stream, but not between the two.
    assert (host, [x for x in lines if x.startswith("host ")]) == ("job-0-1", ["host 1 attempt 0"])
    assert "ValueError: a [bold]bad[/bold] ``` row" in lines
    assert {host: lines[3:] for host, lines in lines_of(second.ends(0)).items()} == {
        f"job-0-{n}": [f"host {n} attempt 1", "no end of line"] for n in (0, 2)
    }

    assert len(namespace.items("secrets")) == 5
    spmdjob("delete", "job", "absent", code=2)
    spmdjob("delete", "job", "absent", "--ignore-not-found")
    assert namespace.items("pods") == []
    eventually(lambda: not namespace.items("secrets"))


def test_each_ending_has_its_exit_code_and_frees_the_slice(spmdjob, namespace):
    def start(name, *flags, **spec):
        file = spmdjob.write(name, **{"command": script("print('up'); forever()")} | spec)
        return spmdjob.start("run", file, "--json", *flags)

    nowhere = namespace.template(nodeSelector={"no": "where"})
    cancelled, lost = start("cancelled"), start("lost")
    failed = start("failed", command=script("sys.exit(7)"), restart={"maxRestarts": 0})
    refused = start("refused", template=namespace.template(dnsPolicy="Sometimes"))
    unreached = start("unreached", "--context=closed")
    foreign = start("foreign", "--namespace=default")
    never = start("never", template=nowhere)
    timed_out = start("timed-out", "--timeout=2s", template=nowhere)
    overdue = start("overdue", activeDeadlineSeconds=2)

    cancelled.prints("| up")
    cancelled.signal(signal.SIGTERM)
    lost.prints("| up")
    Job(namespace, "lost").patch(suspend=True)
    Job(namespace, "lost").patch(suspend=False, template=nowhere, startTimeoutSeconds=2)
    never.prints("no usable node pool has no=where")
    Job(namespace, "never").patch(startTimeoutSeconds=1)

    assert "code 7" in failed.ends(1).json["status"]["message"]
    assert "dnsPolicy" in refused.ends(2).err
    assert "cannot reach the cluster at" in unreached.ends(3).err
    assert 'cannot create resource "spmdjobs"' in foreign.ends(3).err
    assert "attempt 1 did not start within 2 s" in lost.ends(3).err
    assert "no usable node pool has no=where" in never.ends(4).json["status"]["message"]
    assert timed_out.ends(124).json["spec"]["suspend"]
    assert overdue.ends(124).json["status"]["reason"] == "DeadlineExceeded"
    assert "`spmdjob resume cancelled -n" in cancelled.ends(130).err
    eventually(lambda: all(p["status"]["phase"] == "Failed" for p in namespace.items("pods")))


def test_a_live_job_is_followed_inspected_and_resized(spmdjob, namespace):
    command = [*OBEDIENT[:2], OBEDIENT[2].replace("import itertools", ODD_ONE)]
    template = namespace.template(terminationGracePeriodSeconds=5)
    file = spmdjob.write(hosts=3, command=command, template=template)
    assert spmdjob("run", file, "--detach").out == "job\n"
    job, following = Job(namespace, "job"), spmdjob.start("logs", "job", "--follow", "--json")
    waiting, watching = spmdjob.start("wait", "job"), spmdjob.start("status", "job", "--watch")
    running(job, namespace, 0, 3)

    for refused in [spmdjob.start("exec", "job", "--", "true"), spmdjob.start("stacks", "job")]:
        assert "takes `get` and `create` on pods/exec" in refused.ends(3).err
    right = {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["get", "create"]}
    spmdjob.amend_rules(lambda rules: [*rules, right])
    odd = 'echo "$0"; test $SPMD_HOST_ID != 1 || { echo odd >&2; exit 5; }'
    grouped, slow, stacks, resized = (
        spmdjob.start("exec", "job", "--parallel=2", "--", "sh", "-c", odd, "a b;$(c) &=é"),
        spmdjob.start("exec", "job", "--host=2", "--timeout=1", "--", "sleep", "999"),
        spmdjob.start("stacks", "job", "--json"),
        spmdjob.start("resume", "job", "--slices=2"),
    )
    assert grouped.ends(1).out == (
        "== job-0-[0,2] (2 hosts)\na b;$(c) &=é\n== job-0-1: exit code 5\na b;$(c) &=é\nodd\n"
    )
    assert slow.ends(124).out == "== job-0-2: timed out\n"
    places = {host: g["where"].split()[2] for g in stacks.ends(0).json for host in g["hosts"]}
    assert places == {"job-0-0": "<module>", "job-0-1": "<module>", "job-0-2": "read_slowly"}
    assert "only while suspended" in resized.ends(2).err
    waiting.prints("| step")
    waiting.signal(signal.SIGINT)
    assert "left as it is" in waiting.ends(130).err

    following.prints("attempt is 0")
    job.evict("0-0")
    running(job, namespace, 1, 3)
    eventually(lambda: len([x for x in lines_of(following).values() if "attempt is 1" in x]) == 3)
    spmdjob("suspend", "job")
    assert (job.pods(), len(list(namespace.folder.glob("saved1.*")))) == ({}, 3)
    assert "6 hosts" in spmdjob("resume", "job", "--slices=2").out
    running(job, namespace, 2, 6)
    finished(job, namespace)

    for host, lines in lines_of(following.ends(0)).items():
        assert [line for line in lines if "attempt is" in line] == [
            f"attempt is {n}" for n in range(3)
        ], host
    assert "Hosts  ● 3 up" in watching.ends(0).out
    assert "job  Succeeded" in watching.out


def test_a_progress_bar_is_seen_as_it_moves_and_stands_once_afterwards(spmdjob, namespace):
    file = spmdjob.write(command=script(BAR))
    piped = spmdjob.start("run", file)
    piped.prints("job-0-0 | 10%\n")
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as shown, open(terminal, "wb") as tty:
        following = spmdjob.start("logs", "job", "--follow", stdout=tty)
        drawn = bytearray()

        def shows(text):
            while select.select([shown], [], [], 0)[0]:
                drawn.extend(shown.read(4096))
            return text.encode() in drawn

        eventually(lambda: shows(" 10%"))
        assert spmdjob("logs", "job").out == "job-0-0 | first\njob-0-0 | 10%\n"
        (namespace.folder / "10").touch()
        eventually(lambda: shows(" 55%"))
        (namespace.folder / "55").touch()
        following.ends(0)
        assert shows("done")
    # Each state is written after the one before has been erased.
    assert re.search(rb"10%\r\n\x1b\[1A\r\x1b\[2K[^\n]* 55%\r\n\x1b\[1A\r\x1b\[2K", drawn)
    assert {"job-0-0 | 100%", "job-0-0 | done"} < set(piped.ends(0).out.splitlines())
    (last,) = lines_of(spmdjob("logs", "job", "--tail=4", "--json")).values()
    assert sorted(map(bars.drawn, last)) == ["100%", "done", "first", "spmdjob: attempt 1 starts"]


def test_a_pipeline_runs_jobs_side_by_side_from_python(spmdjob, namespace):
    wanted = manifest(image=images.PYTHON, command=script("print(os.environ['N'])"))
    wanted["metadata"] = {"generateName": "side-"}
    with spmdjob.client() as client:
        jobs = [client.submit(wanted, overrides={"env.N": str(n)}) for n in range(2)]
        assert [[x.text for x in client.logs(job, follow=True)] for job in jobs] == [["0"], ["1"]]
        assert {client.wait(job).status.phase for job in jobs} == {Phase.SUCCEEDED}

        printed = spmdjob.folder / "printed.yaml"
        printed.write_text(namespace.kubectl("get", "spmdjob", jobs[0].name, "-o", "yaml"))
        with pytest.raises(AlreadyExists):
            client.submit(printed)
        again = client.submit(printed, overrides={"suspend": True}, replace=True)
        assert again.spec.to_json() == jobs[0].spec.to_json() | {"suspend": True}
        with pytest.raises(NotFound, match="has been deleted"):
            client.delete(jobs[0])
        with pytest.raises(TimeoutError):
            client.wait(again, timeout=0.2)
        client.delete(again)
        assert [job.name for job in client.jobs()] == [jobs[1].name]

        brief = client.submit(wanted, overrides={"env.N": 2, "ttlSecondsAfterFinished": 0})
        list(client.logs(brief, follow=True))
        eventually(lambda: len(client.jobs()) == 1)
        assert client.wait(brief).status.phase is Phase.SUCCEEDED


def test_output_that_cannot_be_written_or_read_changes_no_verdict(spmdjob, namespace):
    flood = script("print(('x' * 999 + '\\n') * 200); forever()")
    unread, sink = os.pipe()
    with open(unread, "rb"), open(sink, "wb") as pipe, open("/dev/full", "wb") as full:
        short = spmdjob.write("full", command=script("print('a')"))
        no_room = spmdjob.start("run", short, stdout=full)
        job = namespace.submit("blocked", command=flood)
        job.until(lambda: job.log("0-0").count("\n") > 200)
        blocked = spmdjob.start("wait", "blocked", "--tail=999", "--timeout=5s", stdout=pipe)
        blocked.prints("blocked had not ended")
    blocked.ends(124)
    assert "cannot write the output: No space" in no_room.ends(0).err

    spmdjob.amend_rules(
        lambda rules: [rule for rule in rules if "pods/log" not in rule["resources"]]
    )
    blind, refused = spmdjob.start("run", short, "--replace"), spmdjob.start("logs", "blocked")
    assert blind.ends(0).err.count("output is not shown") == 1
    assert "pods/log" in refused.ends(3).err
