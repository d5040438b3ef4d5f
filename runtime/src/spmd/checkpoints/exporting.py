"""All hosts write a model's safetensors files together, and none holds more than one at a time."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from spmd.arguments import whole_number
from spmd.checkpoints.borrowing import on_all_hosts
from spmd.checkpoints.export_folder import METADATA, ExportFolder
from spmd.checkpoints.export_plan import plan_files
from spmd.checkpoints.folder import StepFolder
from spmd.checkpoints.leaves import fingerprint
from spmd.checkpoints.sharing import require_shared
from spmd.peers.group import Peers


class Model(NamedTuple):
    """What a framework has to export."""

    # Each tensor's bytes, as it will be written.
    sizes: dict[str, int]
    # Every host calls it with the same names. It returns those tensors, whole, on the host that
    # passes True, and nothing on the others.
    gather: Callable[[list[str], bool], dict[str, Any]]
    # The `save` of safetensors' module for these tensors.
    encode: Callable[[dict[str, Any], dict[str, str]], bytes]
    # The other files, by name.
    small: dict[str, bytes]


def export(store: StepFolder, peers: Peers, describe: Callable[[], Model], limit: int) -> None:
    """Returns on every host once the export is whole."""
    limit = whole_number("max_file_bytes", limit, 1)
    # First, so that a host that is here alone says whom it waits for, and enters no collective.
    peers.agree("export_safetensors()", {"max_file_bytes": limit})
    model = describe()
    plan = plan_files(model.sizes, model.small, limit)
    peers.agree("an export's plan", {"the tensors to export": fingerprint([*model.sizes.items()])})
    require_shared(store.path, peers)
    folder = ExportFolder(store)

    def together(work: Callable[[], None], is_mine: bool = True) -> None:
        on_all_hosts(peers, "an export", work if is_mine else lambda: None)

    def write(files: dict[str, dict[str, Any]]) -> None:
        for file, tensors in files.items():
            if tensors:
                folder.put(file, model.encode(tensors, METADATA))

    def gather(files: list[str]) -> dict[str, dict[str, Any]]:
        turns = zip(files, peers.members)
        return {file: model.gather(plan.weights[file], who == peers.process) for file, who in turns}

    def finish() -> None:
        for name, data in plan.after.items():
            folder.put(name, data)

    together(partial(folder.begin, plan), peers.leads)
    files, hosts = list(plan.weights), len(peers.members)
    for first in range(0, len(files), hosts):
        together(partial(write, gather(files[first : first + hosts])))
    together(finish, peers.leads)


def small_files(config: Any, tokenizer: Any, *others: Any) -> dict[str, bytes]:
    """What each would save. Hugging Face's own calls cannot write to a bucket."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(config, Mapping):
            Path(scratch, "config.json").write_text(json.dumps(dict(config), indent=2))
            config = None
        for thing in (config, tokenizer, *others):
            if thing is None:
                continue
            if not hasattr(thing, "save_pretrained"):
                name, also = ("config", "a dict, or ") if thing is config else ("tokenizer", "")
                raise TypeError(
                    f"{name} is a {type(thing).__name__}; use {also}an object of transformers' "
                    "that has save_pretrained()"
                )
            thing.save_pretrained(scratch)
        files = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in files}
