"""An export's files and its folder, in one process. Hugging Face reads them in ../pytorch."""

import itertools
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from spmd.checkpoints.export_plan import ENTRANCES, plan_files
from spmd.jax import export_safetensors
from tests.runtime.stores import OnDisk


def export(folder, value, **options):
    tree = {name: np.full(4, value, np.float32) for name in "abc"}
    export_safetensors(tree, folder, **{"config": {"value": value}} | options)


def loaded(folder):
    """The config's value and every tensor's, if `from_pretrained` would take the folder."""
    if not ENTRANCES & set(os.listdir(folder)):
        return None
    tensors = {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}
    value = json.loads((folder / "config.json").read_text())["value"]
    return [value, *(tensors[name][0] for name in "abc")]


def test_a_file_is_over_the_limit_only_if_its_one_tensor_is():
    plan = plan_files({"a": 6, "b": 4, "c": 1, "big": 11, "d": 1}, {}, 10)
    assert list(plan.weights.values()) == [["a", "b"], ["c"], ["big"], ["d"]]
    index = json.loads(plan.after["model.safetensors.index.json"])
    assert index["weight_map"]["big"] == "model-00003-of-00004.safetensors"


def test_an_adapter_is_one_file_and_its_config_comes_last():
    plan = plan_files({"a": 8, "b": 8}, {"adapter_config.json": b"{}", "vocab.json": b""}, 10)
    assert plan.names == ["vocab.json", "adapter_model.safetensors", "adapter_config.json"]


def test_arrays_keep_their_values_whatever_their_strides_and_only_floats_are_cast(tmp_path):
    tree = {"turned": np.arange(6).reshape(2, 3).T, "layers": [{"w": jnp.ones(())}]}
    export_safetensors(tree, tmp_path, dtype=jnp.bfloat16)
    arrays = load_file(tmp_path / "model.safetensors")
    assert arrays["turned"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (arrays["turned"].dtype, arrays["layers.0.w"].dtype) == (np.int64, jnp.bfloat16)


@pytest.mark.parametrize(("before", "after"), [(16, 32), (16, 99), (99, 16)])
def test_an_export_that_is_cut_short_anywhere_is_not_whole_and_can_be_repeated(
    before, after, tmp_path, monkeypatch
):
    def stopping(real):
        def change(*arguments):
            if "spmd-probe" not in str(arguments) and next(changes) >= allowed:
                raise KeyboardInterrupt
            return real(*arguments)

        return change

    for allowed in itertools.count():
        export(folder := tmp_path / str(allowed), 1, max_file_bytes=before)
        changes = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("replace", "remove"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            try:
                export(folder, 2, max_file_bytes=after)
                break
            except KeyboardInterrupt:
                pass
        assert loaded(folder) == ([1] * 4 if allowed == 0 else None)
        export(folder, 3)
        assert loaded(folder) == [3] * 4
        assert set(os.listdir(folder)) == {".spmd-export.json", "config.json", "model.safetensors"}
    assert allowed > 5
    assert loaded(folder) == [2] * 4


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model-00001-of-00003.safetensors",
        "model.safetensors.index.json",
        # `from_pretrained` would read these in place of the export.
        "model.safetensors",
        "adapter_config.json",
    ],
)
@pytest.mark.parametrize("has_an_export", [False, True])
def test_a_file_that_the_user_wrote_is_never_replaced(name, has_an_export, tmp_path):
    if has_an_export:
        export(tmp_path, 1, max_file_bytes=16)
    save_file({"a": np.ones(4, np.float32)}, tmp_path / name, {"format": "pt"})
    before = OnDisk(tmp_path).files()
    with pytest.raises(FileExistsError, match=f"holds {name}, which export_safetensors did not"):
        export(tmp_path, 2, max_file_bytes=16)
    assert OnDisk(tmp_path).files() == before


class Tokenizer:
    def __init__(self, files):
        self.files = files

    def save_pretrained(self, folder):
        for name, data in self.files.items():
            OnDisk(Path(folder)).put(name, data)


def test_the_users_other_files_stay_even_if_an_export_once_brought_the_same(tmp_path):
    store = OnDisk(tmp_path)
    theirs = {"README.md": b"mine", "vocab.json": b"same", "templates/own.jinja": b"mine"}
    for name, data in theirs.items():
        store.put(name, data)
    for value in (1, 2):
        brought = {"vocab.json": b"same", "templates/tools.jinja": b"%d" % value}
        export(tmp_path, value, tokenizer=Tokenizer(brought))
        assert brought.items() <= store.files().items()
    export(tmp_path, 3)
    assert theirs.items() <= store.files().items()
    assert "templates/tools.jinja" not in store.files()


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        (lambda: {"rng": jax.random.key(0)}, "rng is of dtype key"),
        (lambda: {"step": 3}, "step is a int"),
        (lambda: {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "both called a.b"),
        (lambda: {"z": np.ones(1, np.complex128)}, "complex128"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused_and_the_earlier_export_stays(
    tree, words, tmp_path
):
    export(tmp_path, 1)
    with pytest.raises(Exception, match=words):
        export_safetensors(tree(), tmp_path)
    assert loaded(tmp_path) == [1] * 4
