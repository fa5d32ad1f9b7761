"""Which files of a folder are read, and that a name on the hub loads just as its folder does."""

import hashlib
import http.server
import json
import shutil
import threading
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.helpers import FIXTURES, assert_same_model, edit_config
from wrapped import SPARE_SHARDS, write_wrapped

import qmoe
from qmoe.checkpoint import _source
from qmoe.cli import main

NAME, NORM = "owner/model", "model.norm.weight"


def fixture(name, folder):
    return shutil.copytree(FIXTURES / name, folder, ignore=shutil.ignore_patterns("expected.*"))


def shard(folder, *names, index="model.safetensors.index.json"):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: names[i % len(names)] for i, key in enumerate(tensors)}
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / index).write_text(json.dumps({"weight_map": places}))


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


@pytest.mark.parametrize("patch", ["a.safetensors", "z.safetensors"])
@pytest.mark.parametrize("counts", [True, False])
def test_the_index_picks_between_two_copies(patch, counts, tmp_path):
    shard(folder := fixture("awq", tmp_path / "model"), "m.safetensors")
    tensors = load_file(folder / "m.safetensors")
    save_file(
        {NORM: tensors[NORM] * 2, "lm_head.weight": tensors["lm_head.weight"]}, folder / patch
    )
    moved = dict.fromkeys(["lm_head.weight", NORM][: 1 + counts], patch)
    edit_config(folder, lambda c: c["weight_map"].update(moved), "model.safetensors.index.json")
    assert qmoe.load(folder).norm.weight.equal(tensors[NORM].float() * (1 + counts))

    edit_config(folder, lambda c: c["weight_map"].pop(NORM), "model.safetensors.index.json")
    with pytest.raises(ValueError, match=f"repeats {NORM} from another file, and no index"):
        qmoe.load(folder)


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "merges.txt", "hf_quant_config.json"]
)
def test_the_size_limit_holds_for_every_file(name, tmp_path):
    with (fixture("awq", tmp_path / "model") / name).open("ab") as file:
        file.truncate(_source.LARGEST_FILE + 1)
    with pytest.raises(ValueError, match=f"{name}: has 100,000,001 bytes, and the limit is"):
        qmoe.load(tmp_path / "model")


class Handler(http.server.BaseHTTPRequestHandler):
    """As much of the hub as a download uses. The server's `state` has a folder for each branch."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        state, path = self.server.state, unquote(urlparse(self.path).path)
        if not (rest := path.partition(f"/{NAME}/")[2]):
            return self.reply(401, X_Error_Code="RepoNotFound")
        verb, revision, *file = rest.split("/", 2)
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in state.branches}
        if not (found := [c for c, branch in commits.items() if revision in (c, branch)]):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        root = state.branches[commits[commit := found[0]]]
        paths = (path for path in root.rglob("*") if path.is_file())
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if verb == "tree":
            rows = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in tags
            ]
            return self.reply(200, json.dumps(rows).encode())
        if verb == "revision":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if (name := file[0]) not in files:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if name.endswith(state.gated):
            return self.reply(401, X_Error_Code="GatedRepo")
        state.asked.add(name)
        return self.reply(200, files[name], ETag=f'"{tags[name]}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.state = SimpleNamespace(branches={}, asked=set(), gated=())
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
    settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
    settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    yield server.state
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.mark.filterwarnings("ignore:kimi_k25. is multimodal")
def test_shards_that_the_decoder_has_no_use_for_stay_on_the_hub(hub, tmp_path, monkeypatch):
    hub.branches["main"] = write_wrapped(tmp_path / "model")
    expected = qmoe.load(tmp_path / "model")
    assert_same_model(qmoe.load(NAME), expected)
    assert main(["inspect", NAME]) == 0
    assert {name for name in hub.asked if name.endswith(".safetensors")} == {"text.safetensors"}
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert_same_model(qmoe.load(NAME), expected)

    tower = torch.nn.ModuleDict({"vision_tower": torch.nn.Linear(3, 2, bias=False)})
    qmoe.load_weights(tower, NAME, ignore=["language_model.*", "mm_projector.*"])
    assert tower["vision_tower"].weight.eq(1).all()
    assert hub.asked >= set(SPARE_SHARDS)


def with_odd_shards(folder):
    shard(folder, "part[1].safetensors", "more/part 2.safetensors")


def with_a_lone_file(folder):
    (folder / "model.safetensors").rename(folder / "awq-4bit.safetensors")


def with_a_named_index(folder):
    shard(folder, "a.safetensors", index="own.safetensors.index.json")
    edit_config(folder, lambda c: c.update(transformers_weights="own.safetensors.index.json"))


def with_the_method_in_a_side_file(folder):
    edit_config(folder, lambda c: c["quantization_config"].pop("quant_method"))


@pytest.mark.parametrize(
    ("name", "change", "unneeded"),
    [
        ("awq", with_odd_shards, ["model-00001-of-00002.safetensors", "consolidated.safetensors"]),
        ("awq", with_a_lone_file, []),
        ("awq", with_a_named_index, ["model.safetensors"]),
        ("modelopt-nvfp4", with_the_method_in_a_side_file, ["model.safetensors.index.json"]),
        ("msmodelslim-w8a8", lambda _: None, ["model.safetensors"]),
    ],
)
def test_a_name_loads_as_its_folder_does(name, change, unneeded, hub, tmp_path, monkeypatch):
    change(folder := fixture(name, tmp_path / "model"))
    add(folder, "tiktoken.model", "additional_chat_templates/rag.jinja")
    needed = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    add(folder, *unneeded, "original/model.safetensors", "pytorch_model.bin", "modeling.py")
    hub.branches["main"], expected = folder, qmoe.load(folder)
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert_same_model(model := qmoe.load(NAME), expected)
        assert model._side_files == expected._side_files
        assert hub.asked == needed


def test_a_revision_is_a_branch_or_a_commit(hub, tmp_path):
    hub.branches |= {"main": FIXTURES / "awq", "8bit": FIXTURES / "gptq-8bit"}
    expected = qmoe.load(FIXTURES / "gptq-8bit")
    for revision in ("8bit", hashlib.sha1(b"8bit").hexdigest()):
        assert_same_model(qmoe.load(NAME, revision=revision), expected)
    assert_same_model(qmoe.load(NAME), qmoe.load(FIXTURES / "awq"))
    qmoe.load_weights(own := qmoe.models.Decoder(expected.config), NAME, revision="8bit")
    torch.testing.assert_close(own(ids := torch.tensor([[1, 2]])), expected(ids))

    with pytest.raises(FileNotFoundError, match="has no branch, tag or commit '3bit'"):
        qmoe.load(NAME, revision="3bit")
    with pytest.raises(ValueError, match=r"revision: is for a name on huggingface\.co"):
        qmoe.load(FIXTURES / "awq", revision="8bit")


@pytest.mark.parametrize("gated", ["", ".safetensors"], ids=["all", "weights"])
def test_a_gated_model_says_what_to_do(gated, hub):
    hub.branches["main"], hub.gated = FIXTURES / "awq", gated
    with pytest.raises(FileNotFoundError, match=r"is gated; ask for access at .* 'hf auth login'"):
        qmoe.load(NAME)


def test_what_cannot_load_is_refused_before_its_weights_come(hub, tmp_path, monkeypatch):
    folder = hub.branches["main"] = fixture("awq", tmp_path / "model")
    edit_config(folder, lambda config: config.update(model_type="llama"))
    with pytest.raises(ValueError, match="model_type 'llama' is not supported"):
        qmoe.load(NAME)
    assert hub.asked == {"config.json"}
    with pytest.raises(FileNotFoundError, match=r"no such model on huggingface\.co; check the"):
        qmoe.load("owner/other")

    add(gguf := tmp_path / "gguf", "model.gguf")
    hub.branches["gguf"] = gguf
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        qmoe.load(NAME, revision="gguf")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in (NAME, "owner/other"):
        with pytest.raises(FileNotFoundError, match=r"could not be fetched .*(?i:offline)"):
            qmoe.load(name)


def test_an_adapter_loads_by_its_name(hub, tmp_path, monkeypatch):
    trained, model = qmoe.load(FIXTURES / "awq"), qmoe.load(FIXTURES / "awq")
    qmoe.add_lora(trained, 2)[1].data.normal_()
    qmoe.save_lora(trained, folder := tmp_path / "adapter", format="peft")
    add(folder, "checkpoint-1/adapter_model.safetensors", "training_args.bin")
    hub.branches |= {"main": FIXTURES / "awq", "tuned": folder}
    with pytest.raises(FileNotFoundError, match=r"has no adapter_config\.json"):
        qmoe.load_lora(model, NAME)
    for offline in (False, True):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        qmoe.remove_lora(model)
        qmoe.load_lora(model, NAME, revision="tuned")
        assert model(ids := torch.tensor([[1, 2]])).equal(trained(ids))
    assert hub.asked == {"adapter_config.json", "adapter_model.safetensors"}
