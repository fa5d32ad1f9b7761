"""What earlier releases promised: their files open, and their names, arguments and flags work."""

import importlib
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from samples import surface
from samples.make import INPUT_IDS, LoneLayers, OtherExperts, OwnModel, SparseModel
from samples.pickles import MORE
from support.helpers import edit_config

import qmoe

SAMPLES = Path(__file__).parent / "samples"
RELEASED = json.loads((SAMPLES / "v1/surface.json").read_text())

PUBLIC = {
    "qmoe": """KVCache QuantizeReport Scheme SlowPathWarning available_backends formats functional
        generate get_backend layers load load_weights models quantize save save_weights set_backend
        use_backend CacheFullError PagedKVCache add_lora load_lora npu remove_lora save_lora
        Calibration CalibrationReport Evaluation LayerError evaluate distributed lora cache
        capture Captured CaptureStatus MergeReport merge_lora convert offload_experts
        plan_size SizePlan""",
    "qmoe.cache": """CacheFullError KVCache LayerCache PaddingError PagedKVCache PagedLayerCache
        Snapshot""",
    "qmoe.distributed": "ExpertParallel ParallelError ParallelExperts",
    "qmoe.formats": "QuantWeight Scheme decode_hifloat8 encode_hifloat8 pack_int4 unpack_int4",
    "qmoe.functional": """cached_rotary_attention embedding experts grouped_linear linear
        quantize_activations quantize_weight rms_norm rotary_attention route sort_by_expert swiglu
        swiglu_quant unsort_and_mix SparseAttentionResult SwiGLUClamp add_grouped_outer_
        grouped_outer lightning_indexer sparse_attention write_paged
        load_balancing_loss router_z_loss
        StateSlots causal_conv gate gated_delta_rule mamba2_scan""",
    "qmoe.layers": """GroupedExperts KVCache LayerCache Linear LinearWeightQuant MoEBlock
        QuantEmbedding QuantGroupedExperts QuantGroupedLinear RMSNorm RotaryAttention SwiGLUMLP
        SwiGLUQuant TopKRouter CacheFullError IndexerAttentionConfig LoRAExperts LoRALinear
        PagedKVCache PagedLayerCache QuantIndexerAttention SwiGLUClamp YaRN
        LatentAttention LatentAttentionConfig LinearScaling Llama3Scaling ProportionalScaling
        CausalConv1d GatedDeltaNet LatentMoEBlock MLP Mamba2 ShortConv OffloadedExperts
        offload_experts""",
    "qmoe.hf": "QmoeConfig capture_status from_pretrained",
    "qmoe.lora": "add_lora remove_lora",
    "qmoe.models": """Decoder DecoderConfig generate GenerationStep AttentionConfig LayerConfig
        DeltaNetConfig Mamba2Config ShortConvConfig""",
    "qmoe.npu": """Format LinearWeightQuant bfloat16 float4_e1m2fn_x2 float4_e2m1fn_x2 float8_e4m3fn
        float8_e5m2 float8_e8m0fnu float16 float32 hifloat8 int4 int8 int32 int64 npu_clipped_swiglu
        npu_convert_weight_to_int4pack npu_dequant_swiglu_quant npu_dynamic_mx_quant
        npu_dynamic_quant npu_format_cast npu_gmm npu_gmm_v2 npu_grouped_matmul
        npu_grouped_matmul_add npu_grouped_matmul_add_ npu_grouped_matmul_swiglu_quant
        npu_grouped_matmul_swiglu_quant_v2 npu_groupmatmul_add_fp32 npu_moe_compute_expert_tokens
        npu_moe_finalize_routing npu_moe_gating_top_k npu_moe_gating_top_k_softmax
        npu_moe_init_routing npu_moe_init_routing_v2 npu_moe_token_permute npu_moe_token_unpermute
        npu_quant_gmm npu_quant_gmm_v2 npu_quant_lightning_indexer npu_quant_matmul
        npu_sparse_flash_attention npu_swiglu npu_swiglu_quant npu_trans_quant_param
        npu_weight_quant_batchmatmul npu_weight_quant_gmm npu_weight_quant_gmm_v2 uint8""",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_surface(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert all(hasattr(module, public) for public in module.__all__)


def positional(words):
    return list(itertools.takewhile(lambda word: not word.startswith("*"), words))


def accepts_the_same_calls(old, new):
    """Whether every call that fitted the `old` parameters means the same to the `new`."""
    before, after = (
        {word.partition("=")[0]: word for word in words if word != "*"} for words in (old, new)
    )
    in_order = [[word.partition("=")[0] for word in positional(words)] for words in (old, new)]
    variadic = any(re.match(r"\*\w", word) for word in old)
    return (
        in_order[0] == in_order[1][: None if variadic else len(in_order[0])]
        and before.keys() <= after.keys()
        and all(after[name] == word for name, word in before.items() if "=" in word)
        and all("=" in after[name] or name[0] == "*" for name in after.keys() - before.keys())
    )


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("x y=1 * z=2", True),
        ("x=0 y=1 w=3 * v=4 z=2 **more", True),
        ("x y=1 z=2", True),
        ("x w=3 y=1 * z=2", False),
        ("x y=2 * z=2", False),
        ("x y * z=2", False),
        ("x * y=1 z=2", False),
        ("x y=1 * w z=2", False),
        ("x y=1", False),
        ("input y=1 * z=2", False),
    ],
)
def test_only_additions_count_as_compatible(new, compatible):
    assert accepts_the_same_calls(["x", "y=1", "*", "z=2"], new.split()) == compatible


def test_released_signatures_accept_the_same_calls():
    broken = {}
    for name, old in RELEASED["signatures"].items():
        new = surface.describe(surface.resolve(name))
        if name.endswith(":generate"):  # None is still 512 on a CPU, and more on a GPU
            old = [word.replace("chunk_size=512", "chunk_size=None") for word in old]
        if (old is None) != (new is None) or (
            old is not None and not accepts_the_same_calls(old, new)
        ):
            broken[name] = old, new
    # Only a cache can make these two: they take its private parts.
    assert broken.keys() == {"qmoe.layers:LayerCache", "qmoe.layers:PagedLayerCache"}, broken


def test_released_fields_keep_their_places():
    for name, old in RELEASED["fields"].items():
        new = surface.fields(cls := surface.resolve(name))
        # Users unpack a tuple, so it cannot even grow.
        assert (new if issubclass(cls, tuple) else new[: len(old)]) == old, name


def test_released_flags_keep_their_meaning():
    flags = surface.flags()
    for name, old in RELEASED["flags"].items():
        new = flags[name]
        assert (new["default"], new["nargs"]) == (old["default"], old["nargs"]), name
        assert new["required"] <= old["required"], name
        if new["choices"] is not None:
            assert old["choices"], name
            assert set(old["choices"]) <= set(new["choices"]), name
    commands = {name.split()[0] for name in RELEASED["flags"]}
    added = flags.keys() - RELEASED["flags"].keys()
    assert not [name for name in added if name.split()[0] in commands and flags[name]["required"]]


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
    """The model is that of the first version."""
    qmoe.load_lora(model := qmoe.load(SAMPLES / "v1/folder"), SAMPLES / "v2/lora.safetensors")
    expected = load_file(SAMPLES / "v1/outputs.safetensors")["lora"]
    torch.testing.assert_close(model(INPUT_IDS), expected)


@pytest.mark.filterwarnings("error")
def test_weights_and_adapters_of_other_experts_open_whole(backend):
    folder, model, outputs = SAMPLES / "v3/experts", OtherExperts(), {}
    for name, load in (("weights", qmoe.load_weights), ("lora", qmoe.load_lora)):
        load(model, folder / f"{name}.safetensors")
        outputs[name] = model(INPUT_IDS)
    torch.testing.assert_close(outputs, load_file(folder / "outputs.safetensors"))


@pytest.mark.filterwarnings("error")
def test_adapters_on_some_projections_open_whole(backend):
    folder, model = SAMPLES / "v5/targets", qmoe.load(SAMPLES / "v1/folder")
    qmoe.load_lora(model, folder / "lora.safetensors")
    torch.testing.assert_close(model(INPUT_IDS), load_file(folder / "outputs.safetensors")["lora"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["lora.safetensors", "peft"])
def test_adapters_under_the_checkpoints_names_open_whole(name, backend):
    folder, model = SAMPLES / "v6/adapters", qmoe.load(SAMPLES / "v1/folder")
    qmoe.load_lora(model, folder / name)
    torch.testing.assert_close(model(INPUT_IDS), load_file(folder / "outputs.safetensors")["lora"])


@pytest.mark.parametrize("name", ["v4/fp8", "v4/fp4", "v7/tables"])
def test_files_of_later_schemes_open_whole(name, backend):
    folder = SAMPLES / name
    model, expected = qmoe.load(folder / "folder"), load_file(folder / "outputs.safetensors")
    qmoe.load_weights(again := qmoe.models.Decoder(model.config), folder / "weights.safetensors")
    torch.testing.assert_close([model(INPUT_IDS), again(INPUT_IDS)], [expected["logits"]] * 2)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_folder_for_mapping_opens_whole(mmap, backend):
    folder = SAMPLES / "v7/mappable"
    expected = load_file(folder / "outputs.safetensors")["logits"]
    torch.testing.assert_close(qmoe.load(folder / "folder", mmap=mmap)(INPUT_IDS), expected)


@pytest.mark.parametrize("kind", ["compressed", "native"])
@pytest.mark.parametrize("version", ["v1"])
def test_saved_folders_of_each_kind_open_whole(version, kind, backend):
    folder = SAMPLES / version / "folders"
    model, expected = qmoe.load(folder / kind), load_file(folder / "outputs.safetensors")[kind]
    qmoe.load_weights(again := qmoe.models.Decoder(model.config), folder / f"{kind}.safetensors")
    torch.testing.assert_close([model(INPUT_IDS), again(INPUT_IDS)], [expected] * 2)


@pytest.mark.parametrize("case", ["rotary", "latent", "paged"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_pickled_models_and_caches_open_whole(version, case):
    model, cache, expected = torch.load(SAMPLES / version / "pickles.pt", weights_only=False)[case]
    assert cache.lengths == [3, 2]
    steps = [model(ids, cache) for ids in MORE.split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), expected)
    assert repr(model)


def test_pickled_state_and_rings_open_whole():
    layer = torch.load(SAMPLES / "v2/pickles.pt", weights_only=False)["state"][0]
    new = torch.zeros(2, 1, 1, 1)
    assert layer.state("last", new[:, 0, 0]).tolist() == [[299], [599]]
    assert layer.append(new, new, window=2)[0].flatten().tolist() == [299, 0, 599, 0]


def test_pickled_slots_open_whole():
    """A convolution has read 1, 2, 3 in one sequence, and 4, 5 in the other."""
    cache, x = torch.load(SAMPLES / "v2/slots.pt", weights_only=False), torch.full((2, 1, 1), 9.0)
    assert cache.lengths == [3, 2]
    state, digits = cache[0].state_slots("inputs", x, (2, 1)), torch.tensor([[[100.0, 10, 1]]])
    assert qmoe.functional.causal_conv(x, digits, state=state).flatten().tolist() == [239, 459]


def test_a_pickled_int8_cache_opens_whole(backend):
    attention, cache, x, expected, keys = torch.load(SAMPLES / "v3/int8.pt", weights_only=False)
    torch.testing.assert_close(attention(x, cache[0]), expected)
    for found in cache[1].append(keys, keys)[:2]:
        torch.testing.assert_close(found[:, :, :3], keys, rtol=0, atol=0.02)


def test_a_folder_opens_with_the_keys_that_its_release_ignored(tmp_path):
    folder = shutil.copytree(SAMPLES / "v1/folder", tmp_path / "old")
    unread = {"sliding_window": 2, "attention_chunk_size": 2, "transformers_weights": "gone"}
    edit_config(folder, lambda config: config.update(unread))
    with pytest.warns(UserWarning, match="The qmoe that saved it ignored that"):
        qmoe.save(model := qmoe.load(folder), tmp_path / "new")
    expected = load_file(SAMPLES / "v1/outputs.safetensors")["folder"]
    outputs = [model(INPUT_IDS), qmoe.load(tmp_path / "new")(INPUT_IDS)]
    torch.testing.assert_close(outputs, [expected] * 2)

    edit_config(tmp_path / "new", lambda config: config.update(attention_chunk_size=2))
    with pytest.raises(ValueError, match="attention_chunk_size is 2"):
        qmoe.load(tmp_path / "new")


@pytest.mark.parametrize("register", ["register_parameter", "register_buffer"])
def test_a_norms_subclass_may_have_a_bias_of_its_own(register):
    class Shifted(qmoe.layers.RMSNorm):
        def forward(self, x):
            return super().forward(x) + self.bias

    getattr(norm := Shifted(4), register)("bias", torch.nn.Parameter(torch.ones(4)))
    assert norm(torch.zeros(4)).tolist() == [1] * 4
