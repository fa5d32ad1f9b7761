"""What earlier releases promised: their files still open, and their names still exist."""

import importlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples.make import INPUT_IDS, LoneLayers, OwnModel

import qmoe

SAMPLES = Path(__file__).parent / "samples"

PUBLIC = {
    "qmoe": """KVCache QuantizeReport Scheme SlowPathWarning available_backends formats functional
        generate get_backend layers load load_weights models quantize save save_weights set_backend
        use_backend""",
    "qmoe.formats": "QuantWeight Scheme pack_int4 unpack_int4",
    "qmoe.functional": """cached_rotary_attention embedding experts grouped_linear linear
        quantize_activations quantize_weight rms_norm rotary_attention route sort_by_expert swiglu
        swiglu_quant unsort_and_mix""",
    "qmoe.layers": """GroupedExperts KVCache LayerCache Linear LinearWeightQuant MoEBlock
        QuantEmbedding QuantGroupedExperts QuantGroupedLinear RMSNorm RotaryAttention SwiGLUMLP
        SwiGLUQuant TopKRouter""",
    "qmoe.models": "Decoder DecoderConfig generate",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_surface(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in module.__all__)


@pytest.mark.parametrize("version", ["v1"])
def test_saved_samples_open_whole(version, backend):
    folder = SAMPLES / version
    models = {"folder": qmoe.load(folder / "folder"), "weights": OwnModel(), "state": LoneLayers()}
    qmoe.load_weights(models["weights"], folder / "weights.safetensors")
    models["state"].load_state_dict(load_file(folder / "state.safetensors"))
    outputs = {name: model(INPUT_IDS) for name, model in models.items()}
    torch.testing.assert_close(outputs, load_file(folder / "outputs.safetensors"))
