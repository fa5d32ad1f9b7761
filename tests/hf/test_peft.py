"""PEFT on packed layers, against PEFT on the float model that holds the dequantized weights."""

import copy
import functools
import json

import pytest
import torch
from peft import (
    AdaLoraConfig,
    AutoPeftModelForCausalLM,
    IA3Config,
    LoHaConfig,
    LoraConfig,
    PeftModel,
    TrainableTokensConfig,
    get_peft_model,
    get_peft_model_state_dict,
    prepare_model_for_kbit_training,
    set_peft_model_state_dict,
)
from safetensors.torch import load_file, save_file
from support.helpers import relative_error
from support.tiny import token_ids
from test_hf import build, experts_with, quantize_with_twin
from transformers import AutoModelForCausalLM

import qmoe.hf
from qmoe.layers import QuantStepwiseExperts
from qmoe.quantization import laid_out

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"target_parameters": EXPERTS}
EVERYTHING = ON_EXPERTS | {"target_modules": ["q_proj", "v_proj"]}
torch.manual_seed(0)  # the fixture that seeds each test comes after this import
IDS = token_ids(2, 9)


@functools.cache
def _models(family):
    torch.manual_seed(0)
    model = build(family)
    return model, quantize_with_twin(model, "w4a16")[1]


def models(family="granitemoe"):
    """A packed model and its float twin."""
    return copy.deepcopy(_models(family))


def config(**options):
    """With a B that is not zero."""
    return LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return get_peft_model(model, config(**options))


def gradients(model):
    model.zero_grad()
    torch.manual_seed(2)
    output = model(input_ids=IDS, labels=IDS)
    output.loss.backward()
    return output.logits, {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        assert relative_error(ours(input_ids=IDS).logits, theirs(input_ids=IDS).logits) < 1e-4


def assert_same_step(ours, theirs):
    (logits, found), (expected_logits, expected) = gradients(ours), gradients(theirs)
    assert relative_error(logits, expected_logits) < 1e-4
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        if gradient is None or gradient.norm() < 1e-7:  # such as that of a key's bias
            assert found[name] is None or found[name].norm() < 1e-7, name
        else:
            assert relative_error(found[name], gradient) < 1e-3, name


def saved(model, folder):
    model.save_pretrained(folder)
    options = json.loads((folder / "adapter_config.json").read_text())
    options = {k: sorted(v) if isinstance(v, list) else v for k, v in options.items()}
    return options, load_file(folder / "adapter_model.safetensors")


MLP = ["gate_proj", "up_proj", "down_proj"]
CASES = {
    "granite": ("granitemoe", EVERYTHING),
    "interleaved and transposed": ("gpt_oss", EVERYTHING),
    "ungated": ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    "one projection": ("gpt_oss", {"target_parameters": ["1.mlp.experts.gate_up_proj"]}),
    "all-linear": ("qwen2_moe", {"target_modules": "all-linear"}),
    "all-linear with latent attention": ("deepseek_v3", {"target_modules": "all-linear"}),
    "old names": ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "shared and routed": ("deepseek_v3", {"target_modules": MLP}),
    "regex": ("qwen2_moe", {"target_modules": r".*\.(gate|up|down)_proj"}),
    "patterns": (
        "granitemoe",
        EVERYTHING
        | {"rank_pattern": {"experts.gate_up_proj": 1}, "alpha_pattern": {"down_proj": 20}}
        | {"use_rslora": True},
    ),
    "all biases": ("gpt_oss", EVERYTHING | {"bias": "all"}),
    "some biases": ("qwen2_moe", {"target_modules": ["q_proj"], "bias": "lora_only"}),
    "bias of B": ("qwen2_moe", {"target_modules": ["q_proj"], "lora_bias": True}),
    "whole modules": ("gpt_oss", EVERYTHING | {"modules_to_save": ["lm_head", "o_proj", "norm"]}),
    "tied whole modules": (
        "granitemoe",
        EVERYTHING | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
def test_an_adapter_trains_saves_and_loads_as_on_the_float_model(family, options, tmp_path):
    ours, theirs = (adapted(model, **options) for model in models(family))
    assert_same_step(ours, theirs)
    (our_config, our_tensors), (their_config, their_tensors) = (
        saved(ours, tmp_path / "ours"),
        saved(theirs, tmp_path / "theirs"),
    )
    assert our_config == their_config
    torch.testing.assert_close(our_tensors, their_tensors, rtol=0, atol=0)
    packed, floats = models(family)
    assert_same_logits(PeftModel.from_pretrained(packed, tmp_path / "theirs"), theirs)
    assert_same_logits(ours, PeftModel.from_pretrained(floats, tmp_path / "ours"))


@pytest.mark.parametrize(
    ("gate", "flags"),
    [
        (torch.maximum, {"has_post_expert_norm": True}),
        (torch.maximum, {"is_concatenated": False, "is_transposed": True, "has_bias": True}),
        (torch.tanh, {"has_gate": False}),
    ],
)
def test_experts_that_run_step_by_step_take_adapters(gate, flags):
    twin = quantize_with_twin(model := experts_with(gate, **flags), "w8a16")[1]
    assert isinstance(model.block, QuantStepwiseExperts)
    targets = [f"block.{name}" for name in model.block.projections]
    x, ids, weights = torch.randn(5, 96), torch.randint(4, (5, 2)), torch.rand(5, 2)
    results = []
    for each in model, twin:
        layer = adapted(each.requires_grad_(False), target_parameters=targets).block
        y = layer(x, ids, weights)
        factors = [p for p in layer.parameters() if p.requires_grad]
        results.append([y, *torch.autograd.grad(y.square().sum(), factors)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_nothing_as_large_as_the_experts_weights_is_kept_for_the_backward_pass():
    def largest_kept(model):
        sizes = []

        def note(tensor):
            sizes.append(tensor.numel() if tensor.dtype == torch.float32 else 0)

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            adapted(model, **ON_EXPERTS)(input_ids=IDS)
        return max(sizes)

    ours, theirs = map(largest_kept, models())
    assert ours < 4 * 64 * 96 <= theirs


def test_dropout_draws_what_it_does_on_the_float_model():
    options = {"target_modules": ["q_proj", "o_proj"], "lora_dropout": 0.5}
    ours, theirs = (adapted(model, **options).train() for model in models())
    assert_same_step(ours, theirs)
    assert relative_error(gradients(ours)[0], gradients(ours.eval())[0]) > 0.01


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
def test_adapters_on_the_embedding_and_the_head_travel_without_their_weights(tmp_path):
    options = {"target_modules": ["embed_tokens", "lm_head"]}
    ours, theirs = (adapted(model, **options) for model in models())
    assert_same_step(ours, theirs)
    assert all(".lora_" in key for key in saved(ours, tmp_path / "ours")[1])
    theirs.save_pretrained(tmp_path / "theirs")
    packed, floats = models()
    assert_same_logits(ours, PeftModel.from_pretrained(floats, tmp_path / "ours"))
    with pytest.warns(UserWarning, match=r"float copy of .*lm_head.base_layer.weight is not load"):
        assert_same_logits(PeftModel.from_pretrained(packed, tmp_path / "theirs"), theirs)
    with pytest.warns(UserWarning, match="float copy"):
        (packed := models()[0]).load_adapter(tmp_path / "theirs")
    assert_same_logits(packed, theirs)


def test_codes_are_never_saved_with_an_adapter(tmp_path):
    with pytest.raises(ValueError, match="embed_tokens: is packed by qmoe"):
        adapted(models()[0], **EVERYTHING).save_pretrained(tmp_path, save_embedding_layers=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    ours, theirs = (adapted(model, **EVERYTHING).train() for model in models())
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    ours.get_base_model().model.layers[0].self_attn.register_forward_hook(
        lambda *_: calls.append(1)
    )
    assert_same_step(ours, theirs)
    assert len(calls) == 2


@pytest.mark.parametrize("scheme", ["w4a8", "fp8", "mxfp4", "nvfp4", "w3a8"])
def test_a_bfloat16_model_trains_and_reloads(scheme, tmp_path):
    packed = build("granitemoe", torch.bfloat16)
    pair = packed, quantize_with_twin(copy.deepcopy(packed).float(), scheme)[1].bfloat16()
    qmoe.quantize(packed, scheme)
    fresh = copy.deepcopy(pair[0])
    ours, theirs = (adapted(model, **EVERYTHING) for model in pair)
    assert ours.dtype == theirs.dtype
    (logits, found), (expected_logits, expected) = gradients(ours), gradients(theirs)
    assert logits.dtype == expected_logits.dtype
    for tensors, others in ([logits], [expected_logits]), (found.values(), expected.values()):
        flat = [torch.cat([t.float().flatten() for t in part]) for part in (tensors, others)]
        assert torch.cosine_similarity(*flat, dim=0) > 0.98
    ours.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(fresh, tmp_path, low_cpu_mem_usage=True)
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wanted", [True, False])
def test_preparing_for_kbit_training_turns_checkpointing_on_and_widens_nothing(wanted):
    qmoe.quantize(model := build("granitemoe", torch.bfloat16), "w4a8")
    prepare_model_for_kbit_training(model, wanted)
    assert model.is_activation_checkpointing == wanted
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_a_few_tokens_get_the_logits_and_gradients_of_the_float_model(family):
    """They take another way through the experts' adapters."""
    results = []
    for model in models(family):
        logits = (model := adapted(model, **ON_EXPERTS))(input_ids=IDS[:1, :3]).logits
        factors = [p for p in model.parameters() if p.requires_grad]
        results.append([logits, *torch.autograd.grad(logits.square().sum(), factors)])
    assert max(map(relative_error, *results)) < 1e-4


def test_generating_between_steps_sees_the_new_adapters():
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    pair = [adapted(model, **EVERYTHING) for model in models()]
    for _ in range(2):
        logits = [m.generate(input_ids=IDS[:1], do_sample=False, **options).logits for m in pair]
        assert relative_error(*map(torch.stack, logits)) < 1e-4
        for factor in (p for model in pair for p in model.parameters() if p.requires_grad):
            factor.data *= 1.5
    assert qmoe.hf.capture_status(pair[0]).how == "replayed"


def test_several_adapters_are_switched_summed_and_removed():
    options = EVERYTHING | {"modules_to_save": ["lm_head"]}
    ours, theirs = pair = [adapted(model, **options) for model in models("qwen2_moe")]
    for model in pair:
        torch.manual_seed(3)
        model.add_adapter("other", config(r=2, target_modules=["k_proj", "q_proj"], **ON_EXPERTS))
    assert_same_step(ours, theirs)
    for active in ["other"], ["default", "other"]:
        for model in pair:
            model.base_model.set_adapter(active)
        assert_same_step(ours, theirs)
    with ours.disable_adapter():
        assert_same_logits(ours, models("qwen2_moe")[0])
    for model in pair:
        model.set_adapter("other")
        model.delete_adapter("default")
    assert_same_step(ours, theirs)


def test_rows_of_a_batch_take_different_adapters_on_linear_layers_only():
    ours, theirs = (adapted(model, target_modules=["q_proj"]).eval() for model in models())
    inputs = {"input_ids": IDS, "adapter_names": ["default", "__base__"]}
    assert relative_error(ours(**inputs).logits, theirs(**inputs).logits) < 1e-4
    with pytest.raises(ValueError, match="mixed adapter batches"):
        adapted(models()[0], **EVERYTHING).eval()(**inputs)


def test_unloading_gives_back_the_packed_model():
    (packed, _), (original, _) = models(), models()
    unloaded = adapted(packed, **EVERYTHING).unload()
    assert repr(unloaded) == repr(original)
    torch.testing.assert_close(unloaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_merging_points_to_qmoe_and_changes_nothing():
    ours, theirs = (adapted(m, target_modules="all-linear") for m in models("qwen2_moe"))
    for merge in ours.merge_and_unload, ours.merge_adapter:
        with pytest.raises(ValueError, match=r"qmoe\.merge_lora"):
            merge()
    assert_same_logits(ours, theirs)
    assert_same_logits(ours, theirs.merge_and_unload())


def test_the_updates_are_given_in_the_layout_of_the_packed_weights():
    packed, floats = models("gpt_oss")
    options = {"target_modules": ["q_proj", "embed_tokens"], **ON_EXPERTS}
    ours, merged = adapted(packed, **options), adapted(floats, **options)
    set_peft_model_state_dict(merged, get_peft_model_state_dict(ours, save_embedding_layers=False))
    merged = merged.merge_and_unload()
    seen = 0
    for path, layer in ours.get_base_model().named_modules():
        for matrix, a, b, scaling in getattr(layer, "low_rank_updates", tuple)():
            base = layer.get_base_layer()
            weight = (base if matrix == "weight" else getattr(base, matrix)).quant_weight
            theirs = merged.get_submodule(path.removesuffix(".base_layer"))
            expected = laid_out(theirs, matrix, getattr(theirs, matrix))
            torch.testing.assert_close(weight.dequantize() + scaling * b @ a, expected)
            seen += 1
    assert seen == 7


@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe"])
def test_transformers_adds_saves_and_loads_adapters_itself(family, tmp_path):
    ours, theirs = pair = models(family)
    for model in pair:
        torch.manual_seed(1)
        model.add_adapter(config(**EVERYTHING))
    assert_same_step(ours, theirs)
    torch.testing.assert_close(saved(ours, tmp_path)[1], saved(theirs, tmp_path / "float")[1])
    (loaded := models(family)[0]).load_adapter(tmp_path)
    assert_same_logits(loaded, theirs)
    loaded.disable_adapters()
    assert_same_logits(loaded, models(family)[0])


Q = {"target_modules": ["q_proj"]}
REFUSED = [
    (config(**Q, use_dora=True), "q_proj: is packed .* not use_dora"),
    (config(**Q, init_lora_weights="pissa"), "q_proj: is packed .*'pissa'"),
    (config(target_modules="all-linear", init_lora_weights="olora"), "q_proj: .*'olora'"),
    (config(**ON_EXPERTS, init_lora_weights="pissa"), "experts: is packed .*'pissa'"),
    (config(**ON_EXPERTS, lora_dropout=0.1), "lora_dropout"),
    (config(**Q, layer_replication=[(0, 2), (0, 1)]), "layer_replication"),
    (config(**Q, trainable_token_indices=[1]), "embed_tokens: .*trainable_token_indices"),
    (config(**Q, modules_to_save=["block_sparse_moe"]), "experts: .*modules_to_save"),
    (config(target_modules=["experts"]), r"takes target_parameters=\['experts.gate_up_proj', "),
    (config(target_parameters=["q_proj.weight"]), "q_proj: .*not target_parameters"),
    (IA3Config(**Q, feedforward_modules=[]), "q_proj: .*IA3Config"),
    (LoHaConfig(target_modules="all-linear"), "q_proj: .*LoHaConfig"),
    (AdaLoraConfig(**Q, total_step=1), "q_proj: .*AdaLoraConfig"),
    (TrainableTokensConfig(token_indices=[1]), "embed_tokens: .*TrainableTokensConfig"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED, ids=[m for _, m in REFUSED])
def test_what_packed_layers_cannot_take_is_refused_and_changes_nothing(options, message):
    model = models()[0]
    before = list(model.named_modules())
    with pytest.raises(ValueError, match=message):
        get_peft_model(model, options)
    assert list(model.named_modules()) == before


def test_layers_that_stay_in_float_take_anything():
    model = build("granitemoe")
    qmoe.quantize(model, "w8a16", skip="*.q_proj")
    assert any("magnitude" in name for name in gradients(adapted(model, **Q, use_dora=True))[1])


def test_an_adapter_is_not_quantized_with_its_model():
    with pytest.raises(ValueError, match=r"q_proj\.lora_A\.default: is part of a PEFT adapter"):
        qmoe.quantize(adapted(models()[1], **EVERYTHING), "w8a16")


def test_the_decoder_is_sent_to_qmoes_own_adapters(tiny_folder):
    with pytest.raises(ValueError, match=r"qmoe\.add_lora"):
        adapted(qmoe.load(tiny_folder, scheme="w8a8"), **EVERYTHING)


def test_an_adapter_finds_the_packed_folder_that_it_was_trained_on(tmp_path):
    packed, floats = models("gpt_oss")
    packed.save_pretrained(tmp_path / "base")
    options = EVERYTHING | {"task_type": "CAUSAL_LM"}
    adapted(qmoe.hf.from_pretrained(tmp_path / "base"), **options).save_pretrained(tmp_path / "a")
    theirs = adapted(floats, **options)
    for loader in AutoPeftModelForCausalLM, AutoModelForCausalLM:
        assert_same_logits(loader.from_pretrained(tmp_path / "a"), theirs)


def test_peft_does_not_go_around_qmoes_own_adapters():
    qmoe.add_lora(model := models()[0])
    with pytest.raises(ValueError, match="remove_lora"):
        adapted(model, **EVERYTHING)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": "all-linear"}, r"\['all-linear'\] leave the routed experts"),
        ({"target_modules": ["q_proj", "up_proj"]}, r"\['up_proj'\] leave the routed experts"),
        ({"target_modules": ["q_proj", "input_linear"]}, "input_linear"),
        ({"target_modules": r".*\.(q|up|down)_proj"}, "leave the routed experts"),
        ({"target_parameters": [*EXPERTS, "experts.w1"]}, r"\['experts.w1'\] match nothing"),
    ],
)
def test_targets_that_miss_the_experts_are_named(options, message):
    with pytest.warns(UserWarning, match=message + r".*'experts.gate_up_proj', 'experts.down_p"):
        adapted(models()[0], **options)


@pytest.mark.filterwarnings("error")
def test_targets_that_do_what_they_say_pass_quietly():
    assert adapted(models()[0], **Q).targeted_module_names
    assert adapted(models("qwen2_moe")[0], target_modules="all-linear").targeted_parameter_names


def test_an_adapter_that_does_not_fit_is_named(tmp_path):
    _, tensors = saved(adapted(models()[1], **EVERYTHING), tmp_path)
    key = "base_model.model.model.layers.1.block_sparse_moe.experts.lora_B.weight"

    def load(changed):
        save_file(changed, tmp_path / "adapter_model.safetensors")
        PeftModel.from_pretrained(models()[0], tmp_path)

    with pytest.raises(ValueError, match=r"no place for model\.layers\.7\."):
        load(tensors | {key.replace(".1.", ".7."): tensors[key].clone()})
    with pytest.raises(RuntimeError, match=r"size mismatch for .*experts\.lora_B"):
        load(tensors | {key: tensors[key][1:]})
    with pytest.warns(UserWarning, match=r"layers\.1\.block_sparse_moe\.experts\.lora_B"):
        load({name: tensor for name, tensor in tensors.items() if name != key})
