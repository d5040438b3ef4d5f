"""A standby in a pod, where it has no privileges and shares a limit on memory."""

from tests.jobs import script
from tests.supervisor.standbys import HAS_A_STANDBY
from tests.testcluster import images

TRAINER = script("""
    import jax
    from jax.experimental.multihost_utils import sync_global_devices as meet
    from spmd_supervisor.joining import memory
    jax.distributed.initialize()
    say("step", 2 * attempt)
    meet("started")
    say("step", 2 * attempt + 1)
    if attempt == 2: sys.exit()
    while not has_a_standby(): time.sleep(0.05)
    if attempt == 1:
        policies = {os.sched_getscheduler(int(t)) for t in os.listdir("/proc/self/task")}
        scores = {open(f"/proc/{pid}/oom_score_adj").read() for pid in (1, "self")}
        assert (policies, len(scores)) == ({os.SCHED_OTHER}, 1)
        touch(f"warm.{host}")
        until("grow")
        # In the end, to where it would not fit beside a standby.
        taken = []
        while memory.room().free > 40e6:
            taken.append(b"x" * 10**7)
            time.sleep(0.01)
        assert not has_a_standby()
    meet("ready")
    if host == 1: raise RuntimeError("told to")
    forever()
""")[2]


def test_a_restart_is_warm_until_the_script_needs_the_standbys_memory(namespace):
    find_ours = "import sys; sys.path.append('/spmdjob')\n"
    (namespace.folder / "train.py").write_text(HAS_A_STANDBY + find_ours + TRAINER)
    job = namespace.submit(
        hosts=2,
        image=images.STOCK_JAX,
        command=["sh", "-c", "cd /shared && python train.py"],
        progress={"stepPattern": r"step (\d+)"},
        template=namespace.template({"resources": {"limits": {"memory": "1Gi"}}}),
    )
    job.reaches(attempt=1)
    job.until(lambda: len(list(namespace.folder.glob("warm.*"))) == 2)
    asking = ["python3", "-I", "-S", "/spmdjob/spmd_supervisor/__main__.py", "--stacks"]
    stacks = namespace.kubectl("exec", "job-0-0", "--", *asking)
    assert "train.py" in stacks
    assert "waiting.py" not in stacks
    (namespace.folder / "grow").touch()

    status = job.reaches("Succeeded")
    assert [failure["summary"] for failure in status["failures"]] == ["RuntimeError: told to"] * 2
    warm, cold = status["attempts"][-2:]
    assert (warm["start"], cold["start"]) == ("Warm", "Cold")
    assert "of 1073 MB of memory was free" in cold["whyCold"]
