"""torch_xla's profiler, as the start-up hook leaves it in processes that share a machine."""

import torch
import torch_xla.debug.profiler as xp

from spmd_supervisor.hook import profiles
from spmd_supervisor.protocol.notes import TRACE_NAME_VARIABLE


def test_each_host_keeps_its_trace_under_its_own_name(mesh, monkeypatch, tmp_path):
    assert xp.__name__ in profiles.PROFILERS
    originals = {name: getattr(xp, name) for name in ("start_trace", "stop_trace")}
    for host in ("job-0-0", "job-0-1"):
        for name, function in originals.items():
            monkeypatch.setattr(xp, name, function)
        monkeypatch.setenv(TRACE_NAME_VARIABLE, host)
        profiles.keep_apart(xp)
        xp.start_trace(tmp_path)
        with xp.Trace(f"on {host}"):
            torch.ones(2, device="xla").sum().item()
        xp.stop_trace()
    traces = sorted(tmp_path.glob("plugins/profile/*/*.xplane.pb"))
    assert [trace.name for trace in traces] == ["job-0-0.xplane.pb", "job-0-1.xplane.pb"]
    assert [b"on job-0-1" in trace.read_bytes() for trace in traces] == [False, True]
    assert [entry.name for entry in tmp_path.iterdir()] == ["plugins"]
