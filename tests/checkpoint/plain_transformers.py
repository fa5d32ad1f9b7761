"""Says of each folder whether transformers, without qmoe, loads it right, wrong, or raises."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig


def verdict(folder, expected, **options):
    try:
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        model(torch.tensor([[1, 2, 3]]))  # which is when packed layers are expanded
    except Exception as error:
        return "asks for qmoe" if "import qmoe.hf" in str(error) else "raises"
    found = model.state_dict()
    # compressed-tensors multiplies in the dtype of the scales, which may be bf16.
    same = (torch.allclose(found[n].float(), t.float(), 2**-7, 0) for n, t in expected.items())
    return "right" if all(same) else "wrong"


def verdicts(case):
    """As it is, and when asked to dequantize. `case` has the folder and its values as floats."""
    expected = AutoModelForCausalLM.from_pretrained(case / "float").state_dict()
    dense = CompressedTensorsConfig(dequantize=True)
    return [verdict(case / "packed", expected, **o) for o in ({}, {"quantization_config": dense})]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with torch.no_grad():
        found = {case.name: verdicts(case) for case in root.iterdir()}
    assert "qmoe" not in sys.modules
    (root / "verdicts.json").write_text(json.dumps(found))
