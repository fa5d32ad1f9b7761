"""What earlier releases promised: their files still open, and their names still exist."""

import importlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples.make import INPUT_IDS, LoneLayers, OwnModel, SparseModel
from samples.pickles import MORE

import qmoe

SAMPLES = Path(__file__).parent / "samples"

PUBLIC = {
    "qmoe": """KVCache QuantizeReport Scheme SlowPathWarning available_backends formats functional
        generate get_backend layers load load_weights models quantize save save_weights set_backend
        use_backend CacheFullError PagedKVCache add_lora load_lora npu remove_lora save_lora
        Calibration CalibrationReport Evaluation LayerError evaluate distributed""",
    "qmoe.distributed": "ExpertParallel ParallelError ParallelExperts",
    "qmoe.formats": "QuantWeight Scheme decode_hifloat8 encode_hifloat8 pack_int4 unpack_int4",
    "qmoe.functional": """cached_rotary_attention embedding experts grouped_linear linear
        quantize_activations quantize_weight rms_norm rotary_attention route sort_by_expert swiglu
        swiglu_quant unsort_and_mix SparseAttentionResult SwiGLUClamp add_grouped_outer_
        grouped_outer lightning_indexer sparse_attention write_paged""",
    "qmoe.layers": """GroupedExperts KVCache LayerCache Linear LinearWeightQuant MoEBlock
        QuantEmbedding QuantGroupedExperts QuantGroupedLinear RMSNorm RotaryAttention SwiGLUMLP
        SwiGLUQuant TopKRouter CacheFullError IndexerAttentionConfig LoRAExperts LoRALinear
        PagedKVCache PagedLayerCache QuantIndexerAttention SwiGLUClamp YaRN
        LatentAttention LatentAttentionConfig""",
    "qmoe.hf": "QmoeConfig",
    "qmoe.models": "Decoder DecoderConfig generate",
    "qmoe.npu": """LinearWeightQuant hifloat8 npu_convert_weight_to_int4pack
        npu_dequant_swiglu_quant
        npu_dynamic_quant npu_gmm npu_gmm_v2 npu_grouped_matmul_add npu_grouped_matmul_add_
        npu_groupmatmul_add_fp32 npu_quant_gmm npu_quant_gmm_v2 npu_quant_lightning_indexer
        npu_sparse_flash_attention npu_swiglu_quant npu_trans_quant_param
        npu_weight_quant_batchmatmul npu_weight_quant_gmm npu_weight_quant_gmm_v2""",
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
    models |= {"sparse": SparseModel(), "lora": qmoe.load(folder / "folder")}
    qmoe.load_weights(models["sparse"], folder / "sparse.safetensors")
    qmoe.load_lora(models["lora"], folder / "lora.safetensors")
    outputs = {name: model(INPUT_IDS) for name, model in models.items()}
    torch.testing.assert_close(outputs, load_file(folder / "outputs.safetensors"))


@pytest.mark.filterwarnings("error")
def test_adapters_with_profiles_open_whole(backend):
    """Only this format has a second version, so the model is that of the first."""
    qmoe.load_lora(model := qmoe.load(SAMPLES / "v1/folder"), SAMPLES / "v2/lora.safetensors")
    expected = load_file(SAMPLES / "v1/outputs.safetensors")["lora"]
    torch.testing.assert_close(model(INPUT_IDS), expected)


@pytest.mark.parametrize("kind", ["compressed", "native"])
@pytest.mark.parametrize("version", ["v1"])
def test_saved_folders_of_each_kind_open_whole(version, kind, backend):
    folder = SAMPLES / version / "folders"
    model, expected = qmoe.load(folder / kind), load_file(folder / "outputs.safetensors")[kind]
    qmoe.load_weights(again := qmoe.models.Decoder(model.config), folder / f"{kind}.safetensors")
    torch.testing.assert_close([model(INPUT_IDS), again(INPUT_IDS)], [expected] * 2)


@pytest.mark.parametrize("case", ["rotary", "latent", "paged"])
def test_pickled_models_and_caches_open_whole(case):
    model, cache, expected = torch.load(SAMPLES / "v1/pickles.pt", weights_only=False)[case]
    assert cache.lengths == [3, 2]
    steps = [model(ids, cache) for ids in MORE.split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), expected)
    assert repr(model)
