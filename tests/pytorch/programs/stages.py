"""Runs pipelines and misuses them. Each host leaves what tests/pytorch/test_pipeline.py checks."""

import contextlib
import itertools
import logging
import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as metrics
from safetensors.torch import load_file

from spmd.islands import group
from spmd.torch import (
    Checkpointer,
    DiLoCo,
    Loader,
    Pipeline,
    data_shard,
    export_safetensors,
    feed,
    make_mesh,
    mean_over_islands,
    this_island,
)
from tests.pytorch.programs.stage_model import LENGTH, Part, examples, sharded, token_losses
from tests.runtime.averaging_claims import leave

FOLDER, BATCH_SIZE, MICROBATCHES = Path(sys.argv[1]), 12, 3
STAGE, STAGES = this_island().index, this_island().count
mesh, results = make_mesh({"data": 2, "tensor": -1}), {}
# The last batch has 5 rows, so a whole data shard is padding, and so is most of a microbatch.
data = examples(3 * BATCH_SIZE + 5)
SAID = []
logging.getLogger("spmd").addFilter(lambda record: SAID.append(record.getMessage()) or True)


def made(rounds=1, mesh=mesh, **options):
    total = rounds * STAGES
    parts = [sharded(Part(number, total), mesh) for number in range(STAGE, total, STAGES)]
    options = {"microbatches": MICROBATCHES, "loss_fn": token_losses} | options
    return parts, Pipeline(parts, mesh, **options)


def errors(parts, loss, tokens, labels, weights, **keywords):
    """Of the loss, and of each gradient. `weights` has one for each token of the real rows."""
    whole = [Part(number, len(parts) * STAGES) for number in range(len(parts) * STAGES)]
    x = (tokens,)
    for part in whole:
        x = part(*x, **keywords)
    plain = (token_losses(x, labels) * weights).sum() / weights.sum()
    plain.backward()
    ours, theirs = (torch.nn.ModuleList(one).parameters() for one in (parts, whole[STAGE::STAGES]))
    found = [abs(loss - plain.item())]
    for own, other in zip(ours, theirs, strict=True):
        found.append(((own.grad.cpu() - other.grad).norm() / other.grad.norm()).item())
        own.grad = None
    return found


def rows_at(step):
    return [data[name][step * BATCH_SIZE :][:BATCH_SIZE] for name in ("tokens", "labels")]


def compilations():
    return metrics.metric_data("CompileTime")[0]


def compare_schedules():
    looped = {"rounds": 2, "microbatches": 6}
    ways = {"1F1B": {}, "GPipe": {}, "Interleaved1F1B": looped, "LoopedBFS": looped}
    for schedule, options in ways.items():
        parts, pipeline = made(schedule=schedule, **options)
        for step, batch, mask in Loader(data, mesh, BATCH_SIZE, start_step=3):
            arguments = {"target": batch["labels"], "mask": mask}
            evaluated = pipeline.evaluate(batch["tokens"], **arguments)
            has_gradients = parts[0].linear.weight.grad is not None
            loss = pipeline.step(batch["tokens"], **arguments)
            results[schedule] = errors(parts, loss, *rows_at(step), torch.ones(5, LENGTH))
            results[f"{schedule} evaluated"] = [evaluated - loss, has_gradients]


def split_further_and_weigh_tokens():
    parts, pipeline = made(specs=[("data", None, "tensor")])
    sent, send = [], group.send_parcel

    def count_and_send(link, label, parcel):
        sent.append(sum(buffer.nbytes for buffer in parcel.buffers))
        send(link, label, parcel)

    group.send_parcel = count_and_send
    tokens, labels = rows_at(0)
    index, count = data_shard(mesh)
    own = [{"tokens": tokens.chunk(count)[index], "labels": labels.chunk(count)[index]}]
    for _, batch, _ in feed(own, mesh):
        scale, weights = (batch["tokens"][..., None] + 1) / 4, batch["labels"] % 3
        loss = pipeline.step(batch["tokens"], target=batch["labels"], mask=weights, scale=scale)
    scale = (tokens[..., None] + 1) / 4
    results["by token"] = errors(parts, loss, tokens, labels, labels % 3, scale=scale)
    results["sent"], results["sum"] = sent.copy(), pipeline.sum(STAGE + 1)


def count_compilations():
    """A microbatch has two rows in both pipelines, so the second needs no new program for it."""
    counts = results["compilations"] = []
    for microbatches in (3, 9):
        (part,), pipeline = made(microbatches=microbatches)
        optimizer = torch.optim.SGD(part.parameters(), 0.1)
        for _, batch, mask in Loader(examples(8 * microbatches), mesh, 2 * microbatches):
            pipeline.step(batch["tokens"], target=batch["labels"], mask=mask)
            optimizer.step()
            optimizer.zero_grad()
            counts.append(compilations())


def draw_random_numbers():
    """Stage 1 has more programs to a step, each of which moves its seed on."""
    (part,), pipeline = made()
    inside, outside = [], []
    part.register_forward_pre_hook(lambda *_: inside.append(torch.rand((), device="xla")))
    part.register_forward_hook(lambda *_: torch_xla.sync() if STAGE == 1 else None)
    torch_xla.manual_seed(0)
    tokens, labels = (rows.to("xla") for rows in rows_at(0))
    for _ in range(2):
        pipeline.evaluate(tokens, target=labels, mask=None)
        outside.append(torch.rand((), device="xla"))
    results["drawn inside"] = [one.item() for one in inside]
    results["drawn outside"] = [one.item() for one in outside]


@contextlib.contextmanager
def refusal(name):
    try:
        yield
    except Exception as error:
        results[name] = f"{type(error).__name__}: {error}"


def misuse():
    def step_with(size=BATCH_SIZE, change=lambda labels: labels, call="step", **options):
        _, batch, mask = next(iter(Loader(data, mesh, size, **options)))
        getattr(pipeline, call)(batch["tokens"], target=change(batch["labels"]), mask=mask)

    is_odd, pipeline = STAGE == 1, made()[1]
    step_with()  # So no mistake is in the first batch.
    attempts = {
        "mean": lambda: mean_over_islands(1.0),
        "diloco": lambda: DiLoCo(Part(0, 1), every=2),
        "snapshots": lambda: Checkpointer(FOLDER / "unused", snapshot_every=1),
        "schedule": lambda: made(schedule="ZBVZeroBubble"),
        "few": lambda: made(microbatches=1),
        "microbatches": lambda: made(microbatches=3 + is_odd),
        "mesh": lambda: made(mesh=make_mesh({"data": -1, "tensor": 1}) if is_odd else mesh),
        "batch": lambda: step_with(16),
        "seed": lambda: step_with(shuffle=True, seed=int(is_odd)),
        "position": lambda: step_with(start_step=int(is_odd)),
        "dtype": lambda: step_with(change=lambda labels: labels.int() if is_odd else labels),
        "shape": lambda: step_with(change=lambda labels: labels[:, : 4 - is_odd]),
        "rows": lambda: step_with(change=lambda labels: labels + is_odd),
        "call": lambda: step_with(call="evaluate" if is_odd else "step"),
    }
    for name, attempt in attempts.items():
        with refusal(name):
            attempt()


def fail_in_a_step_and_go_on():
    """Stage 0 fails too, once it has sent a microbatch, or it would wait for stage 1."""
    (part,), pipeline = made()
    calls = [None] if STAGE == 0 else []
    part.register_forward_pre_hook(lambda *_: calls.pop())
    _, batch, mask = next(iter(Loader(data, mesh, BATCH_SIZE)))
    with contextlib.suppress(RuntimeError):
        pipeline.step(batch["tokens"], target=batch["labels"], mask=mask)
    with refusal("going on"):
        pipeline.step(batch["tokens"], target=batch["labels"], mask=mask)


def own_folder(name):
    return FOLDER / name / f"stage-{STAGE}-of-{STAGES}"


def listed(name):
    dist.barrier()
    return sorted(path.name for path in own_folder(name).glob("[0-9]*"))


def state_at(step):
    return {"w": torch.full((2,), 10.0 * STAGE + step).to("xla")}


def after(name, mishap=None, states=None, metrics=None, step=None, **options):
    """Saves steps 0 to 2, and lets stage 1 have the mishap. Then it resumes, and saves step 5."""
    with Checkpointer(FOLDER / name, every=1, **options) as checkpoints:
        for at in range(3):
            state = states(at) if states and STAGE == 1 else state_at(at)
            checkpoints.save(at, state, metric=metrics and metrics[at])
    kept = listed(name)
    if mishap and STAGE == 1 and dist.get_rank() == 0:
        mishap(own_folder(name))
    dist.barrier()
    SAID.clear()
    with refusal(name), Checkpointer(FOLDER / name, every=1, keep=None) as checkpoints:
        state, start = checkpoints.restore(state_at(-1), step=step)
        results[f"{name} said"] = SAID.copy()
        value = state["w"].cpu()[0].item() - 10 * STAGE
        checkpoints.save(5, state_at(5))
        checkpoints.wait()
        results[name] = {"kept": kept, "resumed": [start, value], "left": listed(name)}


def keep_checkpoints():
    (FOLDER / "whole/stage-0-of-7").mkdir(parents=True, exist_ok=True)  # It never saved.
    after("whole", keep=1)
    after("uncommitted", lambda folder: (folder / "2/commit.json").unlink())
    after("damaged", lambda folder: os.truncate(folder / "2/outline.pt", 10))
    after("nan", states=lambda at: state_at(float("nan") if at else 0), keep=1)
    after("best", metrics=[2.0, 1.0, 3.0], step="best", keep=1)
    after("lost", shutil.rmtree)
    (FOLDER / "other/stage-0-of-7/9").mkdir(parents=True, exist_ok=True)
    with refusal("other"):
        Checkpointer(FOLDER / "other")
    with refusal("metric"), Checkpointer(FOLDER / "metric") as checkpoints:
        checkpoints.save(0, state_at(0), metric=STAGE)
    with Checkpointer(FOLDER / "asked", every=None) as checkpoints:
        results["forced"] = [checkpoints.save(at, {}, force=at == STAGE == 1) for at in range(3)]
        if STAGE == dist.get_rank() == 0:
            (FOLDER / "asked/spmd-save-now").touch()
        results["asked"] = next(at for at in itertools.count(3) if checkpoints.save(at, {}))
    results["asked and kept"] = listed("asked")
    export_safetensors(state_at(2), FOLDER / "exported")
    results["exported"] = load_file(own_folder("exported") / "model.safetensors")["w"].tolist()


compare_schedules()
split_further_and_weigh_tokens()
count_compilations()
draw_random_numbers()
misuse()
keep_checkpoints()
fail_in_a_step_and_go_on()
leave(FOLDER, STAGE, dist.get_rank(), results)
