"""Whole scripts, as `spmdjob run --local` starts them."""

import json
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

from spmd.torch import read_checkpoint
from tests.jobs import eventually, losses, manifest
from tests.supervisor.standbys import HAS_A_STANDBY

EXAMPLE = Path(__file__).parents[3] / "examples" / "fsdp"


def run(folder, job, *flags):
    (folder / "job.yaml").write_text(json.dumps(job))
    command = ["spmdjob", "run", "job.yaml", "--local", *flags]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return ended.returncode, ended.stdout + ended.stderr


def save_a_tiny_model(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([topics["assert"]], vocab_size=257, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=257, n_positions=32, n_embd=16, n_layer=1, n_head=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def test_the_example_trains_in_one_process_and_exports_what_it_learned(tmp_path):
    save_a_tiny_model(tmp_path)
    job = yaml.safe_load((EXAMPLE / "job.yaml").read_text())
    job["spec"] |= {"checkpointDir": "checkpoints", "restart": {"maxRestarts": 0}}
    job["spec"]["command"] = ["python", str(EXAMPLE / "train.py"), "--model=.", "--export=tuned"]
    job["spec"]["command"] += ["--steps=12", "--learning-rate=0.02"]
    code, output = run(tmp_path, job, "--one-process", "--hosts=2")
    assert code == 0, output
    assert "1 local host, 8 CPU devices each, mesh fsdp=8" in output
    assert losses(output)[11] < 0.7 * losses(output)[0]

    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    saved = read_checkpoint(tmp_path / "checkpoints", step=11, part="model")
    torch.testing.assert_close(dict(tuned.state_dict()), saved, rtol=0, atol=0)
    text = torch.tensor(
        [PreTrainedTokenizerFast.from_pretrained(tmp_path).encode("the value of a")]
    )
    assert tuned(text, labels=text).loss < 0.7 * losses(output)[0]


@pytest.mark.parametrize(
    "script",
    [
        "import spmd.torch; spmd.torch.make_mesh()",
        "from torch_xla.runtime import use_spmd; use_spmd()",
    ],
    ids=["with spmd", "without"],
)
def test_cpu_hosts_that_nothing_joins_are_refused(tmp_path, script):
    """As on a cluster of CPUs, where there is no bridge."""
    command = ["env", "SPMD_NUM_PROCESSES=2", "python", "-c", script]
    code, output = run(tmp_path, manifest(command=command, restart={"maxRestarts": 0}))
    assert code == 1
    assert "each would train a copy of its own" in output


TRAINS = """\
import os, signal, sys, threading, torch
from spmd.torch import Checkpointer, Loader, make_mesh
def decode(example, seed):
    if example == 29 and sys.argv[1] == "stall": threading.Event().wait()
    return example
with Checkpointer("checkpoints", every=10**9) as checkpoints:
    state, start = checkpoints.restore({"weights": torch.zeros(4)})
    loader = Loader(range(64), make_mesh(), 8, transform=decode, epochs=None, num_workers=2)
    for step, batch, mask in loader:
        if step == 2 and sys.argv[1] == "crash": raise KeyError("x")
        if step == 2: open("up", "w").close()
        checkpoints.save(step, state)
"""


def launched(folder, mishap, **spec):
    """By a launcher that imports PyTorch too, and does not look at how its trainer ends."""
    (folder / "train.py").write_text(TRAINS)
    launcher = f"import subprocess, torch; subprocess.run(['python', 'train.py', {mishap!r}])"
    return manifest(command=["python", "-c", launcher], restart={"maxRestarts": 0}, **spec)


def test_a_trainer_under_a_python_launcher_saves_when_the_job_is_stopped(tmp_path):
    (tmp_path / "job.yaml").write_text(json.dumps(launched(tmp_path, "none")))
    with subprocess.Popen(["spmdjob", "run", "job.yaml", "--local"], cwd=tmp_path) as job:
        try:
            eventually(lambda: (tmp_path / "up").exists() or job.poll() is not None)
        finally:
            job.terminate()
    assert read_checkpoint(tmp_path / "checkpoints")["weights"].tolist() == [0] * 4


def test_a_python_launcher_cannot_hide_a_crash(tmp_path):
    code, output = run(tmp_path, launched(tmp_path, "crash"), "--json")
    assert (code, '"summary": "KeyError: \'x\'"' in output) == (1, True), output


def test_a_read_that_is_stuck_in_a_worker_is_named_by_its_frame_and_example(tmp_path):
    code, output = run(tmp_path, launched(tmp_path, "stall", progress={"timeoutSeconds": 3}))
    assert (code, "is in decode at train.py:4, reading example 29" in output) == (1, True), output


RESTARTS = """
import logging, time
logging.basicConfig(format="own format: %(message)s")
import torch, torch_xla
from spmd.torch import Loader, make_mesh
total = 0
for step, batch, mask in Loader(range(16), make_mesh(), 8):
    total += (batch * 2).sum().item()
logging.warning("attempt %s sums to %d", os.environ["SPMD_ATTEMPT"], total)
if os.environ["SPMD_ATTEMPT"] == "0":
    while not has_a_standby(): time.sleep(0.05)
    raise KeyError("x")
"""


def test_a_restart_from_a_standby_computes_and_logs_as_a_cold_start_does(tmp_path):
    (tmp_path / "train.py").write_text(HAS_A_STANDBY + RESTARTS)
    code, output = run(tmp_path, manifest(devicesPerHost=2), "--json")
    assert code == 0, output
    assert "own format: attempt 0 sums to 240" in output
    assert "own format: attempt 1 sums to 240" in output
    status = json.JSONDecoder().raw_decode(output)[0]["status"]
    assert status["attempts"][-1]["start"] == "Warm"
