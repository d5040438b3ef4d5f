"""The TPU's own compiler, on our layouts and on the example that measures memory."""

import re

from benchmarks.layout import shapes_of
from tests.runtime.launcher import outputs, run, started


def test_libtpu_compiles_collectives_over_the_layouts():
    cases = ["v2-8/1/2x4", "v3-8/1/1x8", "v3-32/1/2x2x8", "v4-32/1/2x8", "v5p-128/1/8x8"]
    cases += ["v5p-384/1/2x16x6", "v6e-32/1/2x4x4", "v6e-16/2/4x8", "tpu7x-16/2/2x2x8"]
    cases += [f"v5e-16/1/{'x'.join(map(str, shape))}" for shape in shapes_of(16)]
    [compiled] = run(["-m", "tests.libtpu.compile_collectives", *cases], 1)
    assert compiled == dict.fromkeys(cases, True)


def test_the_memory_example_tells_a_model_that_fits_from_one_that_does_not():
    [output] = outputs(["examples/memory/plan.py", "v5p-128"], 1)
    peak, limit = map(
        float, re.search(r"peak of (\S+) GiB on each device, of (\S+)", output).groups()
    )
    weights_and_moments = 64 * 8 * 8192**2 * 12 / 64 / 2**30
    assert weights_and_moments < peak < limit < 96
    with started(["examples/memory/plan.py", "v5e-16"], 1) as [host]:
        assert host.process.wait() == 1
        assert "It does not fit" in host.output
