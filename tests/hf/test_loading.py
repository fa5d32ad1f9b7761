"""Packed checkpoints in transformers' models, against qmoe's decoder and transformers' loader."""

import pytest
import torch
from support.fixtures import NAMES
from support.helpers import FIXTURES, relative_error

import qmoe
import qmoe.hf
from qmoe.layers import QuantGroupedExperts


@pytest.mark.filterwarnings("ignore:some 4-bit experts are held in 8 bits")
@pytest.mark.parametrize("name", NAMES)
def test_every_format_stays_packed(name):
    decoder, ids = qmoe.load(FIXTURES / name, activations="float"), torch.randint(32, (2, 9))
    model = qmoe.hf.from_pretrained(FIXTURES / name, activations="float", dtype=torch.float32)
    assert isinstance(model.model.layers[0].mlp.experts, QuantGroupedExperts)
    assert relative_error(model(ids).logits, decoder(ids)) < 1e-5
