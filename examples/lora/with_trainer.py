"""The same fine-tuning with Hugging Face's Trainer.

    make env-torch && source .venv-torch/bin/activate
    spmdjob run examples/lora/with_trainer.yaml --local

docs/huggingface.md explains each difference.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import torch
import torch_xla
from parts import adapter_of, parse_options, rows_of_tokens, say, sharded_model
from transformers import (
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from spmd.torch import Checkpointer, export_safetensors, init, make_mesh


class ResumingTrainer(Trainer):
    """Its checkpoints are a Checkpointer's. Under FSDPv2, Trainer's own restore no weights."""

    def train_with(self, checkpoints):
        self.create_optimizer_and_scheduler(self.args.max_steps)
        state = {
            "adapter": adapter_of(self.model),
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "progress": "",
        }
        state, start = checkpoints.restore(state)
        if start >= self.args.max_steps:
            return  # A resumed Trainer would take one step more.
        self._created_lr_scheduler = False  # Or train() replaces the one that was just restored.
        self.add_callback(EachStep(checkpoints, state))
        with tempfile.TemporaryDirectory() as folder:
            # From this file, Trainer learns its step and how many batches to pass over.
            Path(folder, "trainer_state.json").write_text(state["progress"])
            self.train(resume_from_checkpoint=folder if start else None)

    def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
        """The weights are already in place."""


class EachStep(TrainerCallback):
    def __init__(self, checkpoints, state):
        self.checkpoints, self.state = checkpoints, state

    def on_step_begin(self, args, state, control, **kwargs):
        torch_xla.manual_seed(args.seed + state.global_step)  # So that dropout resumes too.

    def on_step_end(self, args, state, control, **kwargs):
        torch_xla.sync()
        progress = json.dumps(dataclasses.asdict(dataclasses.replace(state, log_history=[])))
        self.checkpoints.save(state.global_step - 1, self.state | {"progress": progress})

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            say(f"step {state.global_step - 1} loss {logs['loss']:.4f}")


def collate(rows):
    return dict.fromkeys(["input_ids", "labels"], torch.stack(rows))


options = parse_options()
init()  # Before TrainingArguments, which opens the devices.
tokenizer = AutoTokenizer.from_pretrained(options.model)
training, held_out = rows_of_tokens(options, tokenizer)
model = sharded_model(options, make_mesh())
arguments = TrainingArguments(
    tempfile.gettempdir(),  # Nothing is written there.
    # Under SPMD, Trainer sees one device. So this is the global batch, and each host reads it all.
    per_device_train_batch_size=options.batch_size,
    per_device_eval_batch_size=options.batch_size,
    max_steps=options.steps,
    learning_rate=options.learning_rate,
    optim="adamw_torch",  # XLA has no fused one, which is the default.
    save_strategy="no",
    # Trainer cannot see the model's arguments through the wrapper.
    remove_unused_columns=False,
    label_names=["labels"],
    dataloader_pin_memory=False,
    logging_steps=1,
    disable_tqdm=True,
    report_to="none",
)
trainer = ResumingTrainer(model, arguments, collate, list(training), list(held_out))
trainer.remove_callback(PrinterCallback)  # Every host takes itself for the first, and would print.

with Checkpointer(every=options.save_every) as checkpoints:
    trainer.train_with(checkpoints)
# Exact only for whole batches: on XLA, Trainer gives a short last one the weight of a full one.
say(f"held-out loss {trainer.evaluate()['eval_loss']:.4f}")

if options.export:
    export_safetensors(model, options.export, tokenizer=tokenizer)
