"""A Pipeline in a job without islands, where all its stages share the one mesh."""

import copy

import pytest
import torch
import torch_xla.distributed.spmd as xs
from torch import nn

from spmd.torch import Checkpointer, Loader, Pipeline, list_checkpoints, read_checkpoint


class Then(nn.Module):
    """A linear layer, and a function of its output."""

    def __init__(self, function=lambda x: x, before=lambda x: x):
        super().__init__()
        self.linear, self.function, self.before = nn.Linear(4, 4), function, before

    def forward(self, x, *_):
        return self.function(self.linear(self.before(x)))


def squares(output, target):
    return (output - target).square()


ROWS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def step(mesh, parts, rows=ROWS, change=lambda batch: batch, loss_fn=squares, **options):
    pipeline = Pipeline(
        [x.to("xla") for x in parts], mesh, microbatches=2, loss_fn=loss_fn, **options
    )
    _, batch, mask = next(iter(Loader(rows, mesh, 8)))
    return pipeline.step(change(batch), target=batch, mask=mask)


def assert_plain_gradients(parts, plain, tolerance=1e-6):
    squares(nn.Sequential(*plain)(ROWS.to(plain[0].linear.weight.dtype)), ROWS).mean().backward()
    for ours, theirs in zip(parts, plain, strict=True):
        if (expected := theirs.linear.weight.grad) is None:
            assert ours.linear.weight.grad is None
        else:
            found = ours.linear.weight.grad.cpu()
            torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_one_script_runs_without_islands_too(mesh, count):
    plain = copy.deepcopy(parts := [Then() for _ in range(count)])
    step(mesh, parts)
    assert_plain_gradients(parts, plain)


def test_bfloat16_crosses_as_it_is(mesh):
    seen = []
    plain = [Then().bfloat16(), Then(before=lambda x: seen.append(x.dtype) or x).bfloat16()]
    step(mesh, parts := copy.deepcopy(plain), ROWS.bfloat16())
    assert seen == [torch.bfloat16] * 2
    assert_plain_gradients(parts, plain, 0.02)


def test_a_frozen_stage_gets_no_gradient_and_the_next_does(mesh):
    plain = copy.deepcopy(parts := [Then().requires_grad_(False), Then()])
    step(mesh, parts)
    assert_plain_gradients(parts, plain)


def test_gradients_pass_an_output_that_a_module_has_sharded_its_own_way(mesh):
    def shard(x):
        return xs.mark_sharding(x, mesh, (None, "model")) if x.device.type == "xla" else x

    plain = copy.deepcopy(parts := [Then(shard), Then(shard)])
    step(mesh, parts)
    assert_plain_gradients(parts, plain)


def test_a_padding_row_whose_loss_is_infinite_does_not_spoil_the_mean(mesh):
    loss = step(mesh, [Then()], ROWS[:5], loss_fn=lambda x, target: x.detach() * 0 + 1 / target)
    assert loss == pytest.approx((1 / ROWS[:5]).mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss_fn": nn.MSELoss()}, r"returned float32\[\], .* begin with \[4\].*reduction='none'"),
        ({"loss_fn": lambda x, _: x.flatten()}, r"float32\[16\], .* undo any flattening"),
        ({"change": lambda batch: batch[:4]}, r"float32\[4, 4\], float32\[8, 4\].* same number"),
        ({"change": lambda batch: batch.cpu()}, "on the CPU.* on the XLA device"),
        ({"change": lambda batch: batch.clone().requires_grad_()}, "needs a gradient"),
        ({"schedule": "GPipe"}, "Interleaved1F1B or LoopedBFS for a list"),
        ({"specs": ("model", None)}, r"spec of output\[0\].* must be the batch axes"),
    ],
)
def test_a_bad_argument_is_refused_with_its_fix(mesh, options, words):
    with pytest.raises(ValueError, match=words):
        step(mesh, [Then(), Then()], **options)


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda x: {"x": x}, "a dict"), (lambda x: (x, (x, x)), "a tuple among its outputs")],
)
def test_an_output_that_cannot_cross_is_refused(mesh, function, words):
    with pytest.raises(TypeError, match=f"stage 0 returned {words}; .* one flat tuple of them"):
        step(mesh, [Then(function), Then()])


def test_one_stage_does_not_start_over_in_the_folder_of_two(mesh, tmp_path):
    (tmp_path / "stage-1-of-2/9").mkdir(parents=True)
    Pipeline(Then(), mesh, microbatches=2, loss_fn=squares)
    with pytest.raises(ValueError, match="holds a run of 2 stages, and this one has 1"):
        Checkpointer(tmp_path)


def test_a_reader_of_the_folder_above_the_stages_is_sent_to_theirs(tmp_path, caplog):
    (tmp_path / "stage-1-of-2/9").mkdir(parents=True)
    with pytest.raises(FileNotFoundError, match=r"stages of a Pipeline.*/stage-1-of-2$") as raised:
        read_checkpoint(tmp_path)
    assert list_checkpoints(tmp_path) == []
    assert caplog.messages == [str(raised.value)]


def test_a_stage_that_does_not_fit_the_one_before_says_what_it_was_given(mesh):
    with pytest.raises(RuntimeError, match=r"stage 1 failed on \(float32\[4, 3\]\)"):
        step(mesh, [Then(lambda x: x[:, :3]), Then()])
