"""An adapter that crosses between smoothed weights and others warns, and only such a one."""

import functools
import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from test_hf import build
from test_peft import EVERYTHING, adapted, assert_same_logits
from transformers import AutoModelForCausalLM

import qmoe.hf

pytestmark = pytest.mark.filterwarnings("ignore:.*import qmoe.hf before")
UNSMOOTHED, SMOOTHED = "has rescaled this model's channels", "was trained on a smoothed model"


def calibrated(load, folder, seed=0):
    ids = torch.randint(100, (8, 64), generator=torch.Generator().manual_seed(seed))
    return load(folder, "w8a8-token", calibration=[ids])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A float model and a smoothed one, and an adapter that PEFT made on each."""
    root = tmp_path_factory.mktemp("smoothed")
    torch.manual_seed(0)
    build("granitemoe").save_pretrained(root / "float")
    qmoe.save(calibrated(qmoe.load, root / "float"), root / "smooth")
    for name in "float", "smooth":
        model = adapted(qmoe.hf.from_pretrained(root / name), **EVERYTHING)
        model.save_pretrained(root / f"on {name}")
    return root


def from_weights(root, folder):
    qmoe.save_weights(qmoe.load(folder), file := root / "weights.safetensors")
    qmoe.load_weights(model := qmoe.load(root / "float"), file)
    return model


def from_folder(root, folder):
    qmoe.load_weights(model := qmoe.load(root / "float"), folder)
    return model


def saved_again(load, root, folder, **options):
    qmoe.save(load(folder), root / "again", **options)
    return qmoe.load(root / "again")


WAYS = {
    "decoder": lambda root, folder: qmoe.load(folder),
    "transformers": lambda root, folder: qmoe.hf.from_pretrained(folder),
    "weights": from_weights,
    "folder as weights": from_folder,
    "saved by the decoder": functools.partial(saved_again, qmoe.load),
    "saved by transformers": functools.partial(saved_again, qmoe.hf.from_pretrained),
    "saved for vllm": functools.partial(saved_again, qmoe.load, target="vllm"),
}


@pytest.mark.parametrize("load", WAYS.values(), ids=WAYS)
def test_a_saved_model_knows_that_it_was_smoothed(load, root):
    qmoe.load_lora(model := load(root, root / "smooth"), root / "on smooth")
    with pytest.warns(UserWarning, match=UNSMOOTHED):
        qmoe.load_lora(model, root / "on float")


def into_the_adapter_it_has(model, folder):
    adapted(model, **EVERYTHING).load_adapter(folder, "default")


TAKERS = {
    "peft": PeftModel.from_pretrained,
    "transformers": lambda model, folder: model.load_adapter(folder),
    "refill": into_the_adapter_it_has,
    "qmoe": qmoe.load_lora,
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_each_loader_warns_of_a_crossing_and_of_nothing_else(take, root):
    def model(name):
        return qmoe.hf.from_pretrained(root / name, "w8a8" if name == "float" else None)

    take(model("smooth"), root / "on smooth")
    take(model("float"), root / "on float")
    with pytest.warns(UserWarning, match=UNSMOOTHED):
        take(model("smooth"), root / "on float")
    with pytest.warns(UserWarning, match=SMOOTHED):
        take(model("float"), root / "on smooth")


def test_an_adapter_from_smoothed_weights_warns_on_the_float_model(root, tmp_path):
    qmoe.add_lora(model := qmoe.load(root / "smooth"))
    qmoe.save_lora(model, tmp_path, format="peft")
    for folder in tmp_path, root / "on smooth":
        PeftModel.from_pretrained(qmoe.hf.from_pretrained(root / "smooth"), folder)
        with pytest.warns(UserWarning, match=SMOOTHED):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(root / "float"), folder)
        options = json.loads((folder / "adapter_config.json").read_text())
        with pytest.warns(UserWarning, match="fits_only_weights_smoothed"):  # as without qmoe
            LoraConfig.from_peft_type.__wrapped__(LoraConfig, **options)


def test_a_config_that_two_models_share_is_saved_as_each_needs(root, tmp_path):
    shared, names = LoraConfig(**EVERYTHING), ("smooth", "float")
    models = [get_peft_model(qmoe.hf.from_pretrained(root / name), shared) for name in names]
    for name, model in zip(names, models, strict=True):
        model.save_pretrained(tmp_path / name)
        qmoe.load_lora(qmoe.load(root / name), tmp_path / name)
    with pytest.warns(UserWarning, match=SMOOTHED):
        qmoe.load_lora(qmoe.load(root / "float"), tmp_path / "smooth")


def test_only_the_same_smoothing_fits(root):
    qmoe.load_lora(calibrated(qmoe.load, root / "float"), root / "on smooth")
    with pytest.warns(UserWarning, match=SMOOTHED):
        qmoe.load_lora(calibrated(qmoe.load, root / "float", seed=1), root / "on smooth")


def test_other_weights_take_the_mark_away(root):
    model = qmoe.load(root / "smooth")
    qmoe.save_weights(qmoe.load(root / "float", "w8a8"), root / "plain.safetensors")
    qmoe.load_weights(model, root / "plain.safetensors")
    qmoe.load_lora(model, root / "on float")


def test_attention_is_free_to_cross_if_only_the_experts_were_smoothed(root, tmp_path):
    calibrated(qmoe.hf.from_pretrained, root / "float").save_pretrained(tmp_path / "base")
    theirs = adapted(qmoe.hf.from_pretrained(tmp_path / "base"), target_modules=["q_proj"])
    theirs.save_pretrained(tmp_path / "a")
    PeftModel.from_pretrained(qmoe.hf.from_pretrained(root / "float"), tmp_path / "a")
    ours = PeftModel.from_pretrained(qmoe.hf.from_pretrained(tmp_path / "base"), tmp_path / "a")
    assert_same_logits(ours, theirs)
    with pytest.warns(UserWarning, match=UNSMOOTHED):
        qmoe.load_lora(qmoe.load(tmp_path / "base"), root / "on float")


def test_merging_warns_only_if_the_smoothing_came_first(root):
    calibrated(functools.partial(qmoe.load, merge_lora=root / "on float"), root / "float")
    with pytest.warns(UserWarning, match=UNSMOOTHED):
        qmoe.load(root / "smooth", merge_lora=root / "on float")
