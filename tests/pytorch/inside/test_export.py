"""What transformers and PEFT make of an export. ../test_reusing.py has it on several hosts."""

import json

import pytest
import torch
from safetensors.torch import load_file

from spmd.torch import export_safetensors, make_mesh
from tests.pytorch.tiny_gpt import gpt, logits, pretrained, sharded, with_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def fsdp():
    return make_mesh({"fsdp": -1})


def test_a_head_that_has_trained_apart_from_its_embedding_is_exported_untied(fsdp, tmp_path):
    reference, model = gpt(), sharded(gpt(), fsdp)
    assert model.lm_head.weight is not model.transformer.wte.weight, "torch_xla now keeps the tie"
    reference.lm_head.weight = torch.nn.Parameter(reference.lm_head.weight * 2)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    export_safetensors(model, tmp_path)
    assert torch.equal(logits(pretrained(tmp_path)), logits(reference))
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"] is False
    assert model.config.tie_word_embeddings
    assert type(model.transformer.h[0]) is type(model), "the model has lost its wrappers"


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["wte", "c_fc"], "bias": "all"},
        {"modules_to_save": ["lm_head", "ln_f"]},
        {"trainable_token_indices": [0, 5]},
    ],
    ids=str,
)
def test_an_adapter_gives_the_same_logits_alone_and_merged(options, tmp_path):
    from peft import PeftModel

    model = with_lora(gpt(), **options)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter) / 10)
    expected = logits(model)
    export_safetensors(model, tmp_path / "merged", merge=True)
    export_safetensors(model, tmp_path / "adapter")
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(PeftModel.from_pretrained(gpt(), tmp_path / "adapter")), expected)
    torch.testing.assert_close(logits(pretrained(tmp_path / "merged")), expected, atol=1e-4, rtol=0)


def test_trained_weights_that_an_adapter_cannot_hold_are_named(tmp_path, caplog):
    model = with_lora(gpt())
    export_safetensors(model, tmp_path)
    assert "leaves out" not in caplog.text
    model.transformer.ln_f.bias.requires_grad_(True)
    export_safetensors(model, tmp_path)
    assert "leaves out base_model.model.transformer.ln_f.bias," in caplog.text


def test_a_cast_reaches_the_weights_and_the_config(tmp_path):
    export_safetensors(gpt(), tmp_path, dtype=torch.bfloat16)
    assert {x.dtype for x in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}
    assert pretrained(tmp_path).dtype == torch.bfloat16


def test_a_module_of_ones_own_gets_every_name_of_a_shared_weight(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in "ab"), torch.nn.BatchNorm1d(2))
    model[1].weight = model[0].weight
    export_safetensors(model, tmp_path, dtype=torch.float32)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"merge": True}, "has no PEFT adapter"),
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
        ({"tokenizer": "gpt2"}, "tokenizer is a str"),
        ({"max_file_bytes": "2GB"}, "max_file_bytes is '2GB'"),
        ({"model": {"step": 3}}, "step is a int"),
        ({"model": {}}, "no tensor to export"),
        ({"folder": ""}, "folder is ''"),
    ],
)
def test_a_bad_argument_is_refused_and_the_earlier_export_stays(arguments, words, tmp_path):
    good = {"model": {"w": torch.ones(2)}, "folder": tmp_path}
    export_safetensors(**good)
    with pytest.raises((TypeError, ValueError), match=words):
        export_safetensors(**good | arguments)
    assert load_file(tmp_path / "model.safetensors")["w"].tolist() == [1, 1]


def test_an_adapter_never_replaces_the_model_that_it_needs(tmp_path):
    export_safetensors(gpt(), tmp_path)
    with pytest.raises(FileExistsError, match="holds a whole model; export adapters and whole"):
        export_safetensors(with_lora(gpt()), tmp_path)
    assert torch.equal(logits(pretrained(tmp_path)), logits(gpt()))
