"""A job whose every move is the test's to call."""

from tests.jobs import script

# Every host steps until the test says otherwise. It saves on SIGTERM, and exits 0.
OBEDIENT = script("""
    import itertools
    signal.signal(signal.SIGTERM, lambda *_: (touch(f"saved{attempt}.{host}"), sys.exit(0)))
    touch(f"up{attempt}.{host}")
    for step in itertools.count():
        print("step", step)
        time.sleep(0.2)
        if os.path.exists(f"fail{attempt}.{host}"): raise RuntimeError("told to")
        if os.path.exists("finish"): break
""")


def running(job, namespace, attempt, hosts):
    job.reaches("Running", attempt=attempt)
    job.until(lambda: len(list(namespace.folder.glob(f"up{attempt}.*"))) == hosts)
    return job.uids()


def finished(job, namespace):
    (namespace.folder / "finish").touch()
    return job.reaches("Succeeded")
