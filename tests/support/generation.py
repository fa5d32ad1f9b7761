"""What the tests of `qmoe.generate` share."""

import torch
from torch import nn

import qmoe
from qmoe.layers import RotaryAttention


def rows(model, prompts, count=12, stop_tokens=(), **options):
    """What each sequence yields, as a list."""
    steps = qmoe.generate(model, prompts, count, stop_tokens=stop_tokens, **options)
    return torch.stack(list(steps), 1).tolist()


class Fixed(nn.Module):
    """A user's model that always gives the same probabilities."""

    def __init__(self, *probabilities, layers=(0,)):
        super().__init__()
        self.logits, self.layers = torch.tensor(probabilities).log(), layers
        self.attention = RotaryAttention(2, 1)

    def forward(self, input_ids, cache=None):
        for i in self.layers:
            self.attention(torch.zeros(*input_ids.shape, 2), cache[i])
        return self.logits.expand(*input_ids.shape, -1)
