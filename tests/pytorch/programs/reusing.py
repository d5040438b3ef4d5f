"""A GPT-2 under FSDPv2 and LoRA, on several hosts.

The arguments are a folder that the hosts share, a bucket, and a model that JAX has exported.
"""

import gc
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch_xla.distributed.spmd as xs
from peft import PeftModel
from torch.distributed.checkpoint.filesystem import FileSystemReader

from spmd.torch import Checkpointer, export_safetensors, init, load_from, make_mesh
from tests.pytorch.tiny_gpt import gpt, logits, pretrained, sharded, with_lora
from tests.runtime.launcher import report

FILE_BYTES = 5000


def bytes_on_the_host():
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
    memories = [x.untyped_storage() for x in tensors if x.device.type == "cpu"]
    return sum({memory.data_ptr(): memory.nbytes() for memory in memories}.values())


def export_and_count(model, folder, **options):
    """What the host holds, beyond what it did before, as it writes each of its files."""
    gc.collect()
    gc.freeze()  # It hides every older object, which makes counting quick.
    held, save = [], safetensors.torch.save

    def counting(tensors, metadata=None):
        if metadata:
            held.append(bytes_on_the_host())
        return save(tensors, metadata)

    safetensors.torch.save = counting
    export_safetensors(model, folder, max_file_bytes=FILE_BYTES, **options)
    safetensors.torch.save = save
    return held


def distance(model, reference):
    return (logits(model) - logits(reference)).abs().max().item()


def count_reads():
    """A list that gets the number of values in each piece that this host reads from now on."""
    counts, read_data = [], FileSystemReader.read_data

    def counting(reader, plan, planner):
        counts.extend(item.lengths.numel() for item in plan.items)
        return read_data(reader, plan, planner)

    FileSystemReader.read_data = counting
    return counts


def fine_tune(root, mesh, seed):
    model = sharded(with_lora(gpt(seed)), mesh)
    with Checkpointer(root / "tuned") as checkpoints:
        state, start = checkpoints.restore({"model": model})
        if start == 0:
            load_from(root / "source", model, part="model", fresh="*.lora_*")
        checkpoints.save(start, state)
    return model


def main(root, bucket, from_jax):
    rows, grid = make_mesh({"fsdp": -1}), make_mesh({"data": 2, "fsdp": -1})
    whole = sharded(gpt(), rows)
    report(held=export_and_count(whole, root / "whole"))
    with Checkpointer(root / "source") as checkpoints:
        checkpoints.save(7, {"model": whole})
    counts = count_reads()
    load_from(root / "source", whole.transformer.h, part="model.transformer.h")
    report(share_read=sum(counts) / sum(p.numel() for p in whole.transformer.h.parameters()))

    fine_tune(root, grid, 1)
    if torch.distributed.get_rank() == 0:
        shutil.rmtree(root / "source")
    tuned = fine_tune(root, rows, 2)
    report(held_merging=export_and_count(tuned, root / "merged", merge=True))
    for folder in (root, bucket, bucket):
        export_safetensors(tuned, f"{folder}/adapter")

    # The source's weights, with the adapter that the new run's first attempt drew.
    reference, first = with_lora(gpt()), with_lora(gpt(1)).state_dict()
    reference.load_state_dict({k: x for k, x in first.items() if "lora_" in k}, strict=False)
    base = pretrained(root / "whole")
    report(tied=base.lm_head.weight is base.transformer.wte.weight)
    distances = {
        "whole": distance(base, gpt()),
        "merged": distance(pretrained(root / "merged"), reference),
        "adapter": distance(PeftModel.from_pretrained(base, root / "adapter"), reference),
        "no adapter": distance(gpt(), reference),
    }
    report(distances=distances, logits_from_jax=logits(pretrained(from_jax)).tolist())

    xs.mark_sharding(like := torch.zeros(4, 2).to("xla"), grid, ("data", None))
    report(released=load_from(f"{bucket}/released/torch", like, part="model.weight").cpu().tolist())


if __name__ == "__main__":
    init()
    main(Path(sys.argv[1]), *sys.argv[2:])
