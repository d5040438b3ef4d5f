"""An attempt loads what the one before compiled, on every host, and gets the same results."""

import json
import os
import sys

import pytest

from tests.jobs import script

# In attempt 1, host 0 has lost its programs, as a new pod would have. In attempt 2 both hosts have
# theirs, and the script has changed.
TRAINER = """
    import glob, hashlib, json
    folder = os.environ["SPMD_PROGRAMS_DIR"]
    if (attempt, host) == (1, 0):
        for path in glob.glob(f"{folder}/*"): os.truncate(path, os.path.getsize(path) // 2)
    import jax, numpy as np
    from jax._src import compiler
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
    jax.distributed.initialize()

    # Whether the call reached JAX's own function, which is the one that compiles.
    real = compiler.backend_compile_and_load
    while hasattr(real, "__wrapped__"): real = real.__wrapped__
    seen = {"folder": folder}
    def observe(name, function, *args):
        calls = []
        sys.setprofile(lambda frame, *_: frame.f_code is real.__code__ and calls.append(1))
        program = jax.jit(function).lower(*args).compile()
        sys.setprofile(None)
        shards = program(*args).addressable_shards
        bits = hashlib.sha256(b"".join(np.asarray(s.data).tobytes() for s in shards)).hexdigest()
        seen[name] = bool(calls), bits

    def rows(devices):
        values = np.random.default_rng(0).normal(size=(8, 16)).astype("f4")
        sharding = NamedSharding(Mesh(np.array(devices), "d"), P("d"))
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    def gradient(x): return jax.grad(lambda x: jax.nn.softmax(x.T @ x).var())(x)
    def doubled(x): return jax.pure_callback(lambda x: x * 2, x, x)

    observe("step", gradient, rows(jax.devices()))
    observe("reversed", gradient, rows(jax.devices()[::-1]))
    observe("edited", lambda x: x.sum() * (2 if attempt == 2 else 3), rows(jax.devices()))
    observe("callback", doubled, np.ones(3, "f4"))
    def inspect(x): return jax.debug.inspect_array_sharding(x, callback=str) or x
    observe("inspects", inspect, rows(jax.devices()))
    jax.config.update("jax_enable_compilation_cache", False)
    observe("off", lambda x: x + 1, 1)
    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", f"own-{attempt}")
    observe("own cache", lambda x: x + 2, 1)
    jax.config.update("jax_compilation_cache_dir", None)
    import jax.extend
    if host and hasattr(jax.extend, "xla"):
        jax.extend.xla.register_hlo_module_transformation(lambda module: None, name="own")
    else:
        import jax.experimental.serialize_executable
    observe("needs the compiler", lambda x: x + 3, 1)

    open(f"draft.{host}", "w").write(json.dumps(seen))
    os.rename(f"draft.{host}", f"seen.{attempt}.{host}")
    until(f"seen.{attempt}.0", f"seen.{attempt}.1")
    say("step", attempt)
    if attempt < 2 and host == 1: os._exit(1)
"""


def check_reuse(run, python):
    command = [python, *script(TRAINER)[1:]]
    progress = {"stepPattern": r"step (\d+)"}
    job = run(hosts=2, devicesPerHost=2, command=command, progress=progress)
    assert job.ends(0)["attempt"] == 2, job.log
    never = {"callback", "inspects", "off", "own cache", "needs the compiler"}
    for host in (0, 1):
        seen = [json.loads((job.folder / f"seen.{n}.{host}").read_text()) for n in range(3)]
        (folder,) = {attempt.pop("folder") for attempt in seen}
        assert not os.path.exists(folder)
        compiled = [{name for name, (did, _) in attempt.items() if did} for attempt in seen]
        assert compiled == [set(seen[0]), never if host else set(seen[0]), never | {"edited"}]
        differing = [{name for name in one if one[name][1] != seen[0][name][1]} for one in seen]
        assert differing == [set(), set(), {"edited"}]
    assert not [line for line in job.log.splitlines() if "arning" in line or ".cc:" in line]


@pytest.mark.slow
def test_programs_are_reused_on_every_host_that_has_them_and_give_the_same_bits(run):
    check_reuse(run, sys.executable)
