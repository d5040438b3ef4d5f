"""The LoRA examples on two hosts. Imports are slow, so one job runs both, one after the other."""

import re
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.jobs import env, losses
from tests.pytorch.inside.test_local_mode import run, save_a_tiny_model

EXAMPLES = Path(__file__).parents[3] / "examples" / "lora"
CONTEXT, BATCH_SIZE, HELD_OUT, ROWS = 8, 4, 8, 16
# An epoch has two steps. The checkpoint is in the middle of the second, and the kill in the third.
SAVE_EVERY, KILLED_IN, STEPS = 3, 5, 6
NAMES = ["train", "with_trainer"]

# In the first attempt, the first example is cut short by an error, and the second by a kill.
BOTH = f"""
import contextlib, os, runpy, signal, sys, time, spmd.torch
save, attempt = spmd.torch.Checkpointer.save, os.environ["SPMD_ATTEMPT"]
def save_or_fail(checkpoints, step, state):
    if (step, attempt) == ({KILLED_IN}, "0"):
        while not os.path.exists(f"{{name}}/{SAVE_EVERY - 1}/commit.json"): time.sleep(0.05)
        if name == "train": raise InterruptedError
        if os.environ["SPMD_PROCESS_ID"] == "1": os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)
    return save(checkpoints, step, state)
spmd.torch.Checkpointer.save = save_or_fail
sys.path[0] = {str(EXAMPLES)!r}
for name in {NAMES}:
    print("BEGINS", name, attempt)
    os.environ["SPMD_CHECKPOINT_DIR"] = name
    sys.argv.append(f"--export={{name}}-adapter")
    with contextlib.suppress(InterruptedError):
        runpy.run_path(f"{{sys.path[0]}}/{{name}}.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_a_tiny_model(folder)
    (folder / "text").write_text(" ".join(topics["assert"].split())[: CONTEXT * ROWS + 7])
    (folder / "both.py").write_text(BOTH)
    job = yaml.safe_load((EXAMPLES / "job.yaml").read_text())
    command = ["python", "both.py", f"--model={folder}", "--text=text", "--learning-rate=0.1"]
    command += [f"--context={CONTEXT}", f"--batch-size={BATCH_SIZE}", f"--held-out={HELD_OUT}"]
    job["spec"] |= {
        "accelerator": "cpu",
        "hosts": 2,
        "devicesPerHost": 1,
        "command": [*command, f"--steps={STEPS}", f"--save-every={SAVE_EVERY}"],
        "env": env(XLA_FLAGS="--xla_backend_optimization_level=0"),  # It shortens the compiling.
        "restart": {"maxRestarts": 1, "standby": False, "fatalExitCodes": [1]},
    }
    code, output = run(folder, job)
    assert (code, "killed by signal SIGKILL" in output) == (0, True), output
    return folder, output


def printed(output, name, attempt):
    """By the host of rank 0."""
    lines = "\n".join(line for line in output.splitlines() if line.startswith("lora-0-1"))
    return lines.split(f"BEGINS {name} {attempt}")[1].split("BEGINS")[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_run_that_is_cut_short_goes_on_with_the_losses_that_it_had_before(finished, name):
    unbroken, resumed = (losses(printed(finished[1], name, attempt)) for attempt in (0, 1))
    assert list(resumed) == list(range(SAVE_EVERY, STEPS))
    # Trainer logs a step after saving it, so the step of the kill may be missing.
    assert len(unbroken) >= KILLED_IN
    assert unbroken == unbroken | {step: resumed[step] for step in resumed if step in unbroken}


def test_hosts_have_the_same_rows_and_weights(finished):
    assert "is not sharded, so every host must" not in finished[1]


@pytest.mark.parametrize("name", NAMES)
def test_the_held_out_loss_is_that_of_the_exported_adapter_in_plain_pytorch(finished, name):
    folder, output = finished
    tokens = AutoTokenizer.from_pretrained(folder).encode((folder / "text").read_text())
    rows = torch.tensor(tokens[: CONTEXT * HELD_OUT]).view(HELD_OUT, CONTEXT)
    tuned, base = (
        loaded.eval()(input_ids=rows, labels=rows).loss.item()
        for loaded in (
            AutoPeftModelForCausalLM.from_pretrained(folder / f"{name}-adapter"),
            AutoModelForCausalLM.from_pretrained(folder),
        )
    )
    (loss,) = re.findall(r"held-out loss (\d+\.\d+)", printed(output, name, 1))
    assert float(loss) == pytest.approx(tuned, abs=2e-4)
    assert abs(tuned - base) > 5e-3
