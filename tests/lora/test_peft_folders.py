"""What a folder from PEFT may hold: each is applied exactly or refused by name."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import peft
import pytest
import torch
from peft_models import (
    CONFIG,
    STACKS,
    TENSORS,
    assert_same_logits,
    both_models,
    logits,
    trained_by_peft,
    trained_by_qmoe,
)
from safetensors.torch import load_file, save_file

import qmoe

LAYER = "base_model.model.model.layers.1"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return both_models("mixtral", tmp_path_factory.mktemp("base"))


@pytest.fixture
def models(originals):
    return deepcopy(originals)


def write_folder(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / TENSORS)
    (folder / CONFIG).write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config)
    )
    return folder


def pair(module, n, k, rank=2):
    a, b = torch.randn(rank, k) / 4, torch.randn(n, rank) / 4
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}


def assert_refused(model, folder, match, error=ValueError):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(error, match=match):
        qmoe.load_lora(model, folder)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:.*alpha_pattern")
@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": STACKS[:1]},
        {"target_parameters": STACKS[1:]},
        {"target_modules": ["q_proj"], "target_parameters": STACKS, "use_rslora": True},
        {  # "proj" is only the end of a name's last part, and so matches none
            "target_modules": ["q_proj", "v_proj"],
            "target_parameters": [*STACKS, "gate.weight"],
            "rank_pattern": {"down_proj": 5, r"1\.self_attn\.q_proj": 1, "gate.weight": 2},
            "alpha_pattern": {"^model.layers.0.*": 9, "gate_up_proj": 0.5, "proj": 100},
        },
        {"target_modules": ["lm_head"]},  # which saves the head's weight too
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens", "norm"]},
        {"target_modules": ["v_proj"], "lora_dropout": 0.5, "layers_to_transform": [0, 2]},
    ],
    ids=lambda options: "+".join(options),
)
def test_options_are_applied(options, models, tmp_path):
    model, decoder = models
    plain, theirs = logits(decoder), trained_by_peft(model, tmp_path, **options)
    qmoe.load_lora(decoder, tmp_path)
    assert_same_logits(decoder, theirs, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_widened(dtype, models, tmp_path):
    tensors = {k: t.to(dtype) for k, t in pair(f"{LAYER}.self_attn.q_proj", 64, 64).items()}
    folder = write_folder(tmp_path, tensors, target_modules=["layers.1.self_attn.q_proj"])
    plain = logits(decoder := models[1])
    qmoe.load_lora(decoder, folder)
    assert_same_logits(decoder, peft.PeftModel.from_pretrained(models[0], folder), plain)


def each_expert(matrices, experts=range(4), layers=range(3)):
    """As PEFT saved Mixtral's under transformers 4."""
    tensors = {}
    for i in layers:
        for module in (f"{e}.{m}" for e in experts for m in matrices):
            name = f"base_model.model.model.layers.{i}.block_sparse_moe.experts.{module}"
            tensors |= pair(name, *((64, 96) if "w2" in module else (96, 64)))
    return tensors


def test_a_module_for_each_expert_is_read_as_peft_converts_it(models, tmp_path):
    tensors = each_expert(["w1", "w2", "w3"])
    for i in range(3):
        tensors |= pair(f"base_model.model.model.layers.{i}.block_sparse_moe.gate", 4, 64)
    folder = write_folder(tmp_path, tensors, target_modules=["w1", "w2", "w3", "gate"])
    plain = logits(decoder := models[1])
    qmoe.load_lora(decoder, folder)
    assert_same_logits(decoder, peft.PeftModel.from_pretrained(models[0], folder), plain)


@pytest.mark.parametrize("matrices", [["w1"], ["w3", "w2"], ["w1", "w3"]], ids="+".join)
def test_some_experts_with_ranks_of_their_own(matrices, models, tmp_path):
    """PEFT can no longer load these, so the updates are added to the weights."""
    model, decoder = models
    tensors = each_expert(matrices, experts=[0, 3], layers=[1])
    tensors |= pair(f"{LAYER}.block_sparse_moe.experts.2.{matrices[0]}", 96, 64, rank=5)
    patterns = {"rank_pattern": {r"experts\.2\..*": 5}, "alpha_pattern": {r"3\.w.": 1}}
    for key, a in tensors.items():
        if "lora_A" in key:
            expert, matrix = key.split(".")[-4:-2]
            stacks, scale = model.model.layers[1].mlp.experts, {"0": 3, "2": 1.2, "3": 0.5}[expert]
            weights = (*stacks.gate_up_proj.chunk(2, 1), stacks.down_proj)
            weight = weights[["w1", "w3", "w2"].index(matrix)][int(expert)]
            weight += scale * tensors[key.replace("lora_A", "lora_B")] @ a
    plain = logits(decoder)
    qmoe.load_lora(decoder, write_folder(tmp_path, tensors, **patterns))
    assert_same_logits(decoder, model, plain)


@pytest.mark.parametrize("version", [None, "0.18.1", "0.19.0", "0.19.1"])
@pytest.mark.parametrize("stacks", [STACKS, STACKS[1:]], ids=["both", "square"])
@pytest.mark.parametrize("case", ["granitemoe", "gpt_oss"])
def test_each_release_orients_the_factors_in_its_own_way(case, stacks, version, tmp_path):
    """Up to 0.18 the update is ``e i o`` as a stack is stored, and in 0.19.0 A has the outputs."""
    model, decoder = both_models(case, tmp_path / "base", intermediate_size=64, num_hidden_layers=1)
    transposed, tensors = case == "gpt_oss", {}
    a_is_first = not transposed if version == "0.19.0" else transposed or version != "0.19.1"
    for name, stack in model.named_parameters():
        if name.endswith(tuple(stacks)):
            module = name.rpartition(".")[0] + ".base_layer" * ("gate_up" in name)
            if len(stacks) == 2 and not version and not transposed:  # as transformers 4 had them
                module = name.replace("experts.gate_up_proj", "input_linear")
                module = module.replace("experts.down_proj", "output_linear")
            sizes = stack.shape[1:][::-1] if a_is_first else stack.shape[1:]
            tensors |= (factors := pair(f"base_model.model.{module}", *sizes, rank=2 * 4))
            a, b = factors.values()
            update = torch.einsum("ore,eri->eio", b.view(-1, 2, 4), a.view(4, 2, -1))
            stack += 3 * (update if a_is_first else update.mT)
    plain = logits(decoder)
    qmoe.load_lora(
        decoder, write_folder(tmp_path, tensors, target_parameters=stacks, peft_version=version)
    )
    assert_same_logits(decoder, model, plain)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"use_dora": True}, "has use_dora, and qmoe applies plain LoRA, not DoRA"),
        ({"lora_bias": True}, "has lora_bias"),
        ({"init_lora_weights": "olora"}, "has init_lora_weights 'olora', so it was trained on"),
        ({"trainable_token_indices": [1]}, "has trainable_token_indices"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens\.lora_embedding_A.*not a pair"),
    ],
)
def test_other_kinds_of_adapter_are_refused(options, match, models, tmp_path):
    trained_by_peft(models[0], tmp_path, **{"target_modules": ["q_proj"]} | options)
    assert_refused(models[1], tmp_path, match)


Q, EXPERTS = f"{LAYER}.self_attn.q_proj", f"{LAYER}.mlp.experts"
DOWN = {"target_parameters": ["down_proj"]}


@pytest.mark.parametrize(
    ("more", "config", "match"),
    [
        ({}, {"peft_type": "IA3"}, "has peft_type 'IA3'"),
        ({}, {"r": 4}, r"q_proj\.lora_A: expected shape \[4, 64\], got \[2, 64\]"),
        ({}, {"r": "2"}, "adapter_config.json: r"),
        ({}, {"lora_alpha": None}, "adapter_config.json: alpha"),
        ({}, {"rank_pattern": {"*.q_proj": 2}}, "is no regular expression"),
        (pair(Q, 64, 32), {}, r"expected shape \[2, 64\], got \[2, 32\]"),
        ({f"{Q}.lora_B.weight": torch.full((64, 2), torch.nan)}, {}, "lora_B.weight: holds NaN"),
        ({f"{LAYER}.self_attn.v_proj.lora_A.weight": torch.ones(2, 64)}, {}, "lora_B.*missing"),
        ({f"{LAYER}.self_attn.v_proj.lora_B.weight": torch.ones(32, 2)}, {}, "v_proj.*not a pair"),
        (pair("base_model.model.model.visual.qkv", 8, 8), {}, "model.visual.qkv: in the file, but"),
        (pair("base_model.model.layers.1.self_attn.q_proj", 64, 64), {}, "adapts the same"),
        (pair(EXPERTS, 64, 96, 8), {}, "target_parameters names none of its matrices"),
        (pair(EXPERTS, 64, 96, 6), DOWN, r"expected shape \[8, 96\] and a B of \[64, 8\]"),
        (pair(EXPERTS, 64, 96, 8) | pair(f"{EXPERTS}.0.w2", 64, 96), DOWN, "these experts twice"),
        (pair(f"{EXPERTS}.4.w2", 64, 96), {}, "the model has only 4 experts"),
        (pair(f"{EXPERTS}.0.fc", 64, 96), {}, "have no such matrix"),
        ({"base_model.model.lm_head.weight": torch.ones(257, 64)}, {}, "lm_head.weight: saved who"),
        ({"base_model.model.lm_head.weight": torch.ones(260, 64)}, {}, "lm_head.weight: saved who"),
        ({"base_model.model.score.weight": torch.ones(2, 64)}, {}, "score.weight: saved whole"),
        ({f"{Q}.base_layer.bias": torch.ones(64)}, {}, "bias: saved whole"),
    ],
)
def test_what_does_not_fit_changes_nothing(more, config, match, models, tmp_path):
    decoder = trained_by_qmoe(models[1], 2, targets="layers.1.*.q_proj")
    assert_refused(decoder, write_folder(tmp_path, pair(Q, 64, 64) | more, **config), match)


def test_a_saved_embedding_is_known_in_its_packed_form(tmp_path):
    model, _ = both_models("mixtral", tmp_path / "base", tie_word_embeddings=True)
    packed = qmoe.load(tmp_path / "base", scheme="w4a8")
    names = ["base_model.model.lm_head.weight", "base_model.model.model.embed_tokens.weight"]
    tensors = pair(Q, 64, 64) | {name: model.lm_head.weight.clone() for name in names}
    qmoe.load_lora(packed, write_folder(tmp_path, tensors))
    tensors[names[1]][7] += 0.01
    assert_refused(packed, write_folder(tmp_path, tensors), "embed_tokens.weight: saved whole")


@pytest.mark.filterwarnings("ignore:Model has `tie_word", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("target", ["kv_b_proj", "wq_b", "lm_head"])
def test_what_the_decoder_cannot_adapt_goes_into_transformers_model(target, tmp_path):
    options = {"tie_word_embeddings": True, "index_topk": 2}
    model, decoder = both_models("deepseek_v32", tmp_path / "base", **options)
    ours, plain = deepcopy(model), logits(model)
    theirs = trained_by_peft(model, tmp_path, target_modules=[target], lora_alpha=30)
    assert_refused(decoder, tmp_path, f"{target}: in the file, but not.*PEFT itself can")
    qmoe.load_lora(ours, tmp_path)
    assert_same_logits(ours, theirs, plain)


def test_an_option_from_the_future_is_not_ignored_in_silence(models, tmp_path):
    with pytest.warns(UserWarning, match="has use_xlora2, which qmoe does not know"):
        qmoe.load_lora(models[1], write_folder(tmp_path, pair(Q, 64, 64), use_xlora2=True))


def test_finding_the_folder(models, tmp_path):
    decoder, folder = models[1], write_folder(tmp_path / "checkpoint-5", pair(Q, 64, 64))
    (folder / "optimizer.pt").write_text("never read")
    assert_refused(decoder, tmp_path, "choose one of its folders checkpoint-5", FileNotFoundError)
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), "utf-8-sig")
    for source in folder, str(folder / TENSORS), folder / CONFIG:
        qmoe.remove_lora(decoder)
        qmoe.load_lora(decoder, source)
        assert decoder.layers[1].self_attn.q_proj.lora_B.any()
    assert_refused(decoder, shutil.copy(folder / TENSORS, tmp_path), "name the folder with its")
    (folder / TENSORS).rename(folder / "adapter_model.bin")
    assert_refused(decoder, folder, "adapter_model.bin: is a pickle")


def test_a_model_with_pefts_layers_is_left_to_peft(models, tmp_path):
    theirs = trained_by_peft(models[0], tmp_path, target_modules=["q_proj"])
    assert_refused(theirs, tmp_path, "has PEFT's adapters; use its load_adapter")
    with pytest.raises(ValueError, match="save them with its save_pretrained"):
        qmoe.save_lora(theirs, tmp_path / "again", format="peft")


def test_a_save_replaces_only_its_own_files(models, tmp_path):
    decoder = trained_by_qmoe(models[1], targets="*.q_proj")
    (tmp_path / "README.md").write_text("mine")
    for _ in range(2):
        qmoe.save_lora(decoder, tmp_path, format="peft")
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", CONFIG, TENSORS}

    write_folder(tmp_path, pair(Q, 64, 64))
    for remove in TENSORS, CONFIG:
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        with pytest.raises(FileExistsError, match=remove):
            qmoe.save_lora(decoder, tmp_path, format="peft")
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        (tmp_path / remove).unlink()
    with pytest.raises(ValueError, match="format: expected"):
        qmoe.save_lora(decoder, tmp_path, format="hf")


@pytest.mark.parametrize("renames", range(5))
def test_a_save_that_dies_leaves_the_old_adapter_or_the_new(renames, models, tmp_path, monkeypatch):
    old, new = (trained_by_qmoe(deepcopy(models[1]), 2, a, targets="*.q_proj") for a in (4, 9))
    qmoe.save_lora(old, tmp_path / "live", format="peft")
    rename, done = Path.rename, []

    def watched(path, target):
        if len(done) == renames:
            shutil.copytree(tmp_path / "live", tmp_path / "dead")
        done.append(path)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", watched)
    qmoe.save_lora(new, tmp_path / "live", format="peft")
    qmoe.load_lora(models[1], tmp_path / "dead")
    assert logits(models[1]).equal(logits(old if renames < 3 else new))


def test_a_folder_remembers_the_weights_that_it_was_trained_on(models, tmp_path):
    qmoe.save_lora(trained_by_qmoe(decoder := models[1]), tmp_path, format="peft")
    decoder.layers[0].self_attn.q_proj.base.weight.data[:, ::3] *= 4
    with pytest.warns(UserWarning, match=r"trained on other weights in layers\.0\.self_attn\.q_"):
        qmoe.load_lora(decoder, tmp_path)
    save_file(
        load_file(tmp_path / TENSORS), tmp_path / "new", {"qmoe_peft": '{"format_version": 2}'}
    )
    (tmp_path / "new").replace(tmp_path / TENSORS)
    assert_refused(decoder, tmp_path, "has format version 2")


def test_what_peft_would_refuse_is_not_written(tmp_path):
    decoder = trained_by_qmoe(both_models("nemotron_h", tmp_path / "base")[1])
    with pytest.raises(ValueError, match=r"mamba\.out_proj.*PEFT takes no adapter"):
        qmoe.save_lora(decoder, tmp_path / "ours", format="peft")
    assert not (tmp_path / "ours").exists()


@pytest.mark.filterwarnings("ignore:.*too few tokens")
def test_a_smoothed_model_warns_of_a_folder_without_a_record(models, tmp_path):
    qmoe.quantize(decoder := models[1], "w8a8", calibration=[torch.randint(257, (4, 64))])
    with pytest.warns(UserWarning, match="calibration has rescaled this model's channels"):
        qmoe.load_lora(decoder, write_folder(tmp_path, pair(Q, 64, 64)))
