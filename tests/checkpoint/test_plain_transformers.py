"""Without qmoe, transformers loads a saved folder right or raises; or else `save` has warned."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from every_family import FAMILIES, write_expanded, write_float
from hf.unknown_families import build
from plain_transformers import verdict
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

import qmoe
import qmoe.hf
from qmoe.checkpoint import read_config

pytestmark = pytest.mark.filterwarnings("ignore:You passed", "ignore:target. the schemes suit")
FLOAT_EMBEDDING = {"embed_tokens": None}
# A family, a scheme, overrides and a target -> what comes of plain `from_pretrained`.
CASES = [
    ("mixtral", "w4a8", None, None, "right"),
    ("lfm2_moe", "w8a8", None, None, "right"),
    ("mixtral", "w4a16", None, "vllm", "right"),
    ("mixtral", "w4a16-asym", None, None, "raises"),
    ("mixtral", "w8a8-token", None, "vllm", "raises"),
    ("mixtral", "w8a16", {"*.o_proj": "w4a16"} | FLOAT_EMBEDDING, None, "right"),
    ("granitemoe", "w4a8", None, None, "asks for qmoe"),
    ("granitemoe", "w4a16", None, "vllm", "wrong"),
    ("nemotron_h", "w8a8-token", None, "vllm", "wrong"),
    ("mixtral", "nvfp4", None, None, "asks for qmoe"),
    ("mixtral", "w4a16", {"layers.1.mlp": "w4a16-asym"}, None, "asks for qmoe"),
    ("mixtral", "w8a16", {"*.o_proj": "w4a16"}, None, "asks for qmoe"),
    ("mixtral", "hif8", None, None, "asks for qmoe"),
]


def outcomes(root, cases, **changes):
    """For each case that `save` accepts, whether it warned, and transformers' two verdicts."""
    warned = {}
    for i, (family, scheme, overrides, target) in enumerate(cases):
        if not (source := root / family).exists():
            write_float(family, source, **changes)
        model, folder = qmoe.load(source, scheme, overrides=overrides), root / "cases" / str(i)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                qmoe.save(model, folder / "packed", target=target)
            except ValueError as error:
                if not str(error).startswith("target:"):
                    raise
                continue
        warned[i] = any("qmoe.hf" in str(warning.message) for warning in caught)
        write_expanded(model, folder / "float")
    script = Path(__file__).with_name("plain_transformers.py")
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # or it would fetch kernels for gpt-oss
    command = [sys.executable, script, root / "cases"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    verdicts = json.loads((root / "cases" / "verdicts.json").read_text())
    return {i: (warned[i], *verdicts[str(i)]) for i in warned}


def test_a_folder_loads_right_or_raises_or_was_warned_of(tmp_path):
    found = outcomes(tmp_path, [case[:-1] for case in CASES])
    for i, case in enumerate(CASES):
        warned, plain, expanded = found[i]
        assert (plain, warned) == (case[-1], case[-1] == "wrong"), case
        assert expanded != "wrong" or plain != "asks for qmoe", case


def test_a_family_that_is_not_tested_here_asks_for_qmoe(tmp_path):
    """transformers would leave this one's head random."""
    qmoe.quantize(model := build("deepseek_v4"), "w8a16")
    qmoe.save(model, tmp_path)
    assert "import qmoe.hf" in read_config(tmp_path)["experts_implementation"]
    with pytest.warns(UserWarning, match="may leave some of its layers random"):
        qmoe.save(model, tmp_path, target="vllm")
    assert "experts_implementation" not in read_config(tmp_path)


def test_the_import_lifts_the_guard_and_warns_of_what_it_does_not_mend(tmp_path):
    source, out = write_float("mixtral", tmp_path / "source"), tmp_path / "out"
    qmoe.save(qmoe.load(source, "nvfp4"), out)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out))(torch.tensor([[1]]))
    assert AutoModelForCausalLM.from_pretrained(out).config._experts_implementation == "auto"
    dense = CompressedTensorsConfig(dequantize=True)
    with pytest.warns(UserWarning, match="may drop its experts' global scales"):
        AutoModelForCausalLM.from_pretrained(out, quantization_config=dense)

    # Neither mark passes to the next model that has this one's config.
    model = qmoe.load(source, "w8a16")
    model._side_files = qmoe.load(out)._side_files
    qmoe.save(model, out)
    assert "transformers_may" not in read_config(out)["qmoe"]
    assert "experts_implementation" not in read_config(out)


SCHEMES = [
    *("w8a8", "w8a16", "w8a8-token", "w8a16-g32", "w8a16-asym"),
    *("w4a8", "w4a16", "w4a16-g128", "w4a16-channel", "w4a16-asym"),
    *("fp8", "fp8-g32", "fp8-channel", "fp8a8", "mxfp4", "nvfp4", "mxfp4a8", "nvfp4a8"),
]


def assert_never_silently_wrong(tmp_path, cases, **changes):
    found = outcomes(tmp_path, cases, **changes)
    for i, (warned, plain, expanded) in found.items():
        # Expanding on request reads all layers but the experts by one scheme.
        mixed = {"*.o_proj", "embed_tokens"} <= set(cases[i][2] or ())
        assert plain != "wrong" or warned, cases[i]
        assert expanded != "wrong" or warned or mixed, cases[i]
    assert (False, "right", "right") in found.values()


@pytest.mark.slow
def test_every_family(tmp_path):
    ways = [("w4a8", None), ("fp8", None), ("mxfp4", "vllm"), ("w8a8-token", "vllm")]
    cases = [(family, scheme, None, target) for family in FAMILIES for scheme, target in ways]
    assert_never_silently_wrong(tmp_path, cases)


@pytest.mark.slow
@pytest.mark.parametrize("size", [192, 256])
def test_every_scheme_alone_and_mixed(tmp_path, size):
    cases = []
    for scheme in SCHEMES:
        cases += [("qwen3_moe", scheme, None, target) for target in (None, "vllm")]
        cases += [("qwen3_moe", scheme, FLOAT_EMBEDDING, None)]
        for part in ("layers.1.mlp", "*.o_proj"):
            cases += [("qwen3_moe", "w8a16", {part: scheme}, None)]
            cases += [("qwen3_moe", scheme, {part: "w8a16"} | FLOAT_EMBEDDING, None)]
    sizes = {"hidden_size": size, "moe_intermediate_size": size, "num_hidden_layers": 2}
    assert_never_silently_wrong(tmp_path, cases, **sizes)


def test_with_qmoe_imported_it_can_expand_gemma_too(tmp_path):
    model = qmoe.load(write_float("gemma4_text", tmp_path / "source"), "w8a16")
    qmoe.save(model, tmp_path / "packed")
    write_expanded(model, tmp_path / "float")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "float").state_dict()
    dense = CompressedTensorsConfig(dequantize=True)
    assert verdict(tmp_path / "packed", expected, quantization_config=dense) == "right"
