"""What a pod's supervisor costs, beside a small script that prints ten steps a second."""

from benchmarks._cluster import own_namespace
from tests.jobs import script
from tests.testcluster import machine

_SCRIPT = """
    def seconds(): return sum(map(int, open("/proc/1/stat").read().split()[13:15])) / 100
    def resident(pid): return int(open(f"/proc/{pid}/statm").read().split()[1]) * 4096 / 1e6
    began, used = time.time(), seconds()
    for step in range(300):
        print("step", step, "loss 2.3456")
        time.sleep(0.1)
    share = (seconds() - used) / (time.time() - began)
    open("footprint", "w").write(f"{share} {resident(1)} {resident('self')}")
"""


def main() -> None:
    if obstacle := machine.obstacle():
        print(f"Skipped: {obstacle}.")
        return
    with own_namespace() as namespace:
        watched = {"command": script(_SCRIPT), "progress": {"stepPattern": r"step (\d+)"}}
        namespace.submit("footprint", **watched).reaches("Succeeded")
        share, resident, bare = map(float, (namespace.folder / "footprint").read_text().split())
    print(
        f"The supervisor used {share:.2%} of a core, and {resident:.1f} MB of memory, "
        f"which is {resident / bare:.1f} times the script's memory."
    )
