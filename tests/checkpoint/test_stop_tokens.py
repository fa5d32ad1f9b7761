import json
import shutil

import pytest
from support.tiny import byte_tokenizer
from transformers import AutoTokenizer

import qmoe
from qmoe.checkpoint._stop_tokens import read_stop_tokens
from qmoe.models import FAMILIES
from qmoe.text import Tokenizer


@pytest.mark.parametrize(
    ("config", "older"),
    [
        ({"eos_token": "<turn>"}, None),
        ({"eos_token": "a"}, None),
        ({"eos_token": {"__type": "AddedToken", "content": "<turn>"}}, None),
        ({"eos_token": "<end>"}, {"eos_token": {"content": "<turn>"}}),
        (
            {"eos_token": "<turn>", "added_tokens_decoder": {"257": {"content": "<turn>"}}},
            {"eos_token": "a"},
        ),
        ({"tokenizer_class": "GPT2TokenizerFast"}, None),
    ],
)
def test_the_tokenizers_eos_is_the_one_that_transformers_finds(config, older, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<turn>", "<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if older:
        (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    found = read_stop_tokens(files | {"config.json": b'{"eos_token_id": [7, 3]}'})
    assert found == (7, 3, AutoTokenizer.from_pretrained(tmp_path).eos_token_id)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tokenizer_without_a_config_stops_where_the_command_does(family, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["</s>", "<|endoftext|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    files = {"tokenizer.json": (tmp_path / "tokenizer.json").read_bytes()}
    files["config.json"] = json.dumps({"model_type": family}).encode()
    expected = Tokenizer.from_files(files, FAMILIES[family].model_type).stop_tokens
    assert set(read_stop_tokens(files)) == expected


@pytest.mark.parametrize("eos", ["</s>", "12", [None], 2.5, True, [[1]]])
def test_a_bad_eos_token_id_is_named(eos):
    with pytest.raises(ValueError, match=r"generation_config\.json: eos_token_id is"):
        read_stop_tokens({"generation_config.json": json.dumps({"eos_token_id": eos}).encode()})


def test_a_model_loads_with_a_damaged_tokenizer(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert qmoe.load(folder).stop_tokens == (9, 0)
    (folder / "tokenizer.json").write_text("{")
    with pytest.warns(UserWarning, match=r"tokenizer\.json: not valid JSON"):
        assert qmoe.load(folder).stop_tokens == (9,)
