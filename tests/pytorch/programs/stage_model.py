"""A model in parts, between which floats, integers, booleans, a scalar and None pass."""

import torch
import torch_xla.distributed.spmd as xs
from torch import nn
from torch.nn.functional import cross_entropy, dropout

WORDS, LENGTH, WIDTH = 8, 4, 8


class Part(nn.Module):
    def __init__(self, number, count, drops=0.0):
        super().__init__()
        torch.manual_seed(number)
        self.is_first, self.is_last, self.drops = number == 0, number == count - 1, drops
        self.words = nn.Embedding(WORDS, WIDTH)
        self.linear = nn.Linear(WIDTH, WORDS)

    def forward(self, *given, scale=1.0):
        if self.is_first:
            (tokens,) = given
            given = 0, tokens, tokens % 3 > 0, 0, None
        x, tokens, is_kept, penalty, _ = given
        x += self.words(tokens)
        x = torch.where(is_kept[..., None], dropout(self.linear(x), self.drops).tanh(), x) * scale
        penalty = penalty + self.linear.weight.square().mean()
        return (x, penalty) if self.is_last else (x, tokens, is_kept, penalty, None)


def token_losses(output, labels):
    logits, penalty = output
    return cross_entropy(logits.transpose(1, 2), labels, reduction="none") + penalty


def examples(count):
    tokens = torch.randint(WORDS, (2, count, LENGTH), generator=torch.Generator().manual_seed(9))
    return {"tokens": tokens[0], "labels": tokens[1]}


def sharded(part, mesh):
    part.to("xla")
    xs.mark_sharding(part.linear.weight, mesh, mesh.axis_names)
    return part
