"""Saving loses nothing: not a user's files, and not the old model before the new one is whole."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.helpers import FIXTURES, assert_same_model, edit_config
from support.tiny import reference_model

import qmoe
from qmoe.checkpoint import _load, _save, _source, _tensors
from qmoe.models import Decoder, DecoderConfig

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, locks and limits")
SIZES = {"vocab_size": 12, "hidden_size": 32, "intermediate_size": 8, "num_heads": 4}


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def hidden(folder):
    return list(folder.rglob(".*"))


def decoder(layers=1, tokenizer=None):
    model = Decoder(DecoderConfig(**SIZES, num_layers=layers, num_experts=2, top_k=1))
    model._side_files = {name: text.encode() for name, text in (tokenizer or {}).items()}
    return model.requires_grad_(False)


def tokenizer_of(model):
    files = model._side_files.items()
    return {name: data for name, data in files if not name.endswith("config.json")}


def which(models, folder):
    """The one that the folder holds, in every tensor and every file."""
    found = qmoe.load(folder)
    [model] = (m for m in models if m.norm.weight.equal(found.norm.weight))
    assert found.config.num_layers == model.config.num_layers
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert tokenizer_of(found) == tokenizer_of(model)
    return model


@pytest.fixture
def models(monkeypatch):
    """Some share the names of all their shards, and one has a single file."""
    monkeypatch.setattr(_save, "_SHARD_BYTES", 30_000)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # only a loss of power would show it
    tokenizers = [
        {"tokenizer.json": "a", "chat_template.jinja": "a"},
        {"tokenizer.json": "b", "additional_chat_templates/tools.jinja": "b"},
        {"vocab.json": "c"},
    ]
    made = [decoder(layers, files) for layers, files in zip((2, 2, 1), tokenizers, strict=True)]
    for model in made:
        model.norm.weight.normal_()
    return made


class StopError(Exception):
    pass


@contextlib.contextmanager
def before_each_change(monkeypatch, action):
    """`action` runs before every call that changes a folder."""

    def preceded(call):
        return lambda *args, **options: (action(), call(*args, **options))[1]

    with monkeypatch.context() as patch:
        for owner, name in ((Path, "rename"), (os, "unlink"), (os, "rmdir"), (os, "mkdir")):
            patch.setattr(owner, name, preceded(getattr(owner, name)))
        yield


@pytest.mark.parametrize(("old", "new"), [(0, 1), (1, 2)])
def test_every_moment_of_a_save_has_one_model_whole(old, new, models, tmp_path, monkeypatch):
    """A copy of the folder is what a kill at that moment would leave."""
    qmoe.save(models[old], folder := tmp_path / "model")
    (folder / "notes.txt").write_text("mine")
    moments = []
    with before_each_change(monkeypatch, lambda: moments.append(contents(folder))):
        qmoe.save(models[new], folder)
    qmoe.save(models[2], tmp_path / "clean")
    clean, seen = contents(tmp_path / "clean") | {"notes.txt": b"mine"}, []
    for i, (files, _) in enumerate(itertools.groupby(moments)):
        for name, data in files.items():
            (path := tmp_path / str(i) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        seen.append(models.index(which(models, copy := tmp_path / str(i))))
        if "config.json" in files:  # other libraries, which know of nothing hidden, read it too
            plain = shutil.copytree(copy, f"{copy}-plain", ignore=shutil.ignore_patterns(".*"))
            assert which(models, plain) is models[seen[-1]]
        qmoe.save(models[2], copy)
        assert (contents(copy), hidden(copy)) == (clean, [])
    assert [model for model, _ in itertools.groupby(seen)] == [old, new]


def test_a_failure_at_any_step_leaves_one_model_whole(models, tmp_path, monkeypatch):
    for step in itertools.count():
        qmoe.save(models[1], tmp_path)
        calls = itertools.count()

        def fail(calls=calls, step=step):
            if next(calls) == step:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), before_each_change(monkeypatch, fail):
            qmoe.save(models[2], tmp_path)
            break
        assert which(models, tmp_path) in models[1:]
    assert step > 10


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.slow)])
def test_killed_saves_lose_nothing_beside_a_logger(count, models, tmp_path):
    folder, dice, done, logged = tmp_path / "model", random.Random(0), threading.Event(), []
    qmoe.save(models[0], folder)
    start = time.perf_counter()
    qmoe.save(models[0], folder)
    seconds = time.perf_counter() - start

    def log():
        while not done.wait(0.02):
            (folder / f"log-{len(logged)}.txt").write_text(str(len(logged)))
            logged.append(len(logged))

    (logger := threading.Thread(target=log)).start()
    try:
        for i in range(count):
            if not (child := os.fork()):
                try:
                    torch.set_num_threads(1)
                    for model in itertools.cycle(dice.sample(models, 3)):
                        qmoe.save(model, folder)
                finally:
                    os._exit(0)
            time.sleep(dice.uniform(0, 4 * seconds))
            os.kill(child, signal.SIGINT if i % 2 else signal.SIGKILL)
            if i % 2:  # Python drops an interrupt that lands in a finalizer
                time.sleep(seconds)
                os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            which(models, folder)
    finally:
        done.set()
        logger.join()
    qmoe.save(models[2], folder)
    qmoe.save(models[2], tmp_path / "clean")
    logs = {f"log-{i}.txt": str(i).encode() for i in logged}
    assert (contents(folder), hidden(tmp_path)) == (contents(tmp_path / "clean") | logs, [])


@posix
def test_saves_at_the_same_time_take_turns(models, tmp_path):
    failures = []

    def save(model):
        try:
            for _ in range(3):
                qmoe.save(model, tmp_path / "model")
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=save, args=[model]) for model in models]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert (failures, hidden(tmp_path)) == ([], [])
    which(models, tmp_path / "model")


@pytest.mark.parametrize("error", [FileExistsError, FileNotFoundError])
def test_another_save_may_clear_up_while_the_workplace_is_made(
    models, tmp_path, monkeypatch, error
):
    """What the system says if the workplace, or the folder around it, is removed just then."""
    mkdir, errors = os.mkdir, [error] * 2

    def interrupted(path, *rest):
        if errors and os.path.basename(path) == ".qmoe-save":
            raise errors.pop()
        mkdir(path, *rest)

    monkeypatch.setattr(os, "mkdir", interrupted)
    qmoe.save(models[1], tmp_path / "model")
    assert (which(models, tmp_path / "model"), errors, hidden(tmp_path)) == (models[1], [], [])


def test_a_file_where_the_workplace_belongs_is_named_and_kept(models, tmp_path):
    (tmp_path / ".qmoe-save").write_text("mine")
    with pytest.raises(FileExistsError, match="qmoe-save"):
        qmoe.save(models[0], tmp_path)
    assert (tmp_path / ".qmoe-save").read_text() == "mine"


def test_a_failed_first_save_leaves_no_folder(models, tmp_path):
    def stop(*_):
        raise StopError

    with pytest.raises(StopError):
        qmoe.save(models[0], tmp_path / "a" / "b", progress=stop)
    assert not os.listdir(tmp_path)


def test_a_users_files_are_never_moved(models, tmp_path, monkeypatch):
    """So a volume mounted inside stays, and so does a shell that works there."""
    (tmp_path / "data").mkdir()
    for name in ("data/config.json", "extra.safetensors", "model-7-of-9.safetensors"):
        (tmp_path / name).write_text("mine")

    def marks():
        paths = tmp_path / "data", tmp_path / "data/config.json", tmp_path / "extra.safetensors"
        return tmp_path.stat().st_ino, [(p.stat().st_ino, p.stat().st_ctime_ns) for p in paths]

    before = marks()
    monkeypatch.chdir(tmp_path)
    for model in models:
        qmoe.save(model, ".")
        assert which(models, ".") is model
    assert marks() == before
    assert (tmp_path / "model-7-of-9.safetensors").read_text() == "mine"
    assert not (tmp_path / "chat_template.jinja").exists()


@pytest.mark.filterwarnings("error")
def test_tokenizer_files_that_a_user_added_or_edited_stay(models, tmp_path):
    qmoe.save(models[0], tmp_path)
    mine = {"chat_template.jinja": b"edited", "merges.txt": b"mine"}
    for name, data in mine.items():
        (tmp_path / name).write_bytes(data)
    for model in (models[0], qmoe.load(tmp_path), decoder()):
        qmoe.save(model, tmp_path)
        assert tokenizer_of(qmoe.load(tmp_path)) == mine | {"tokenizer.json": b"a"}
    with pytest.warns(UserWarning, match="keeps your .*merges.txt, though this model has another"):
        qmoe.save(models[2], tmp_path)
    assert tokenizer_of(qmoe.load(tmp_path)) == mine | {"vocab.json": b"c"}


def test_a_folder_without_a_record_keeps_what_may_be_the_users(models, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "samples/v1/folder", tmp_path / "model")
    for name in (*os.listdir(folder), "tokenizer.json", "vocab.json"):
        (folder / name).touch()
    (folder / "chat_template.jinja").write_text("edited")
    for edited in ("chat_template.jinja", "config.json"):
        os.utime(folder / edited, (time.time() + 60,) * 2)
    with pytest.warns(UserWarning, match="keeps your chat_template.jinja, vocab.json"):
        qmoe.save(models[0], folder)
    expected = {"tokenizer.json": b"a", "vocab.json": b"", "chat_template.jinja": b"edited"}
    assert tokenizer_of(qmoe.load(folder)) == expected


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "model-00001-of-00002.safetensors",
        "quant_model_weight_w8a8.safetensors",
        "quant_model_description.json",
        "config.json",
        "generation_config.json",
    ],
)
def test_a_file_of_another_model_is_in_the_way_even_if_it_arrives_late(name, models, tmp_path):
    def arrive(*_):
        if name.endswith(".json"):
            (tmp_path / name).write_text("{}")
        else:
            save_file({"a": torch.ones(1)}, tmp_path / name)

    with pytest.raises(FileExistsError):
        qmoe.save(models[0], tmp_path, progress=arrive)
    assert os.listdir(tmp_path) == [name]


@posix
@pytest.mark.parametrize("name", [".qmoe-save", "additional_chat_templates"])
def test_nothing_is_removed_through_a_link(name, models, tmp_path):
    qmoe.save(models[1], other := tmp_path / "other")
    folder = shutil.copytree(other, tmp_path / "model", ignore=shutil.ignore_patterns(name))
    (folder / name).symlink_to(other if name == ".qmoe-save" else other / name)
    before = contents(other)
    with pytest.raises(FileExistsError, match=f"{name}: is"):
        qmoe.save(models[0], folder)
    assert contents(other) == before
    assert which(models, folder) is models[1]


def test_a_file_where_a_subfolder_goes_leaves_the_old_model(models, tmp_path):
    qmoe.save(models[0], tmp_path)
    (tmp_path / "additional_chat_templates").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="additional_chat_templates: is in the way"):
        qmoe.save(models[1], tmp_path)
    assert contents(tmp_path) == before


def test_a_users_file_that_load_would_refuse_stops_a_save(tmp_path):
    with (tmp_path / "vocab.txt").open("wb") as file:
        file.truncate(_source.LARGEST_FILE + 1)
    with pytest.raises(ValueError, match=r"vocab\.txt: has 100,000,001 bytes, and the limit is"):
        qmoe.save(decoder(), tmp_path)
    assert os.listdir(tmp_path) == ["vocab.txt"]


def test_others_models_are_refused(tiny_folder, tmp_path):
    model, before = qmoe.load(tiny_folder), contents(tiny_folder)
    qmoe.save(model, tmp_path / "ours")
    type(reference_model()).from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "derived")
    for folder in (tiny_folder, tmp_path / "derived"):
        with pytest.raises(FileExistsError, match=r"qmoe did not write its .*model\.safetensors"):
            qmoe.save(model, folder)
    assert contents(tiny_folder) == before


def test_a_damaged_model_is_mended_by_saving_again(models, tmp_path):
    qmoe.save(models[0], tmp_path)
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    os.truncate(first, 100)
    second.unlink()
    qmoe.save(models[1], tmp_path)
    assert which(models, tmp_path) is models[1]


@pytest.mark.parametrize("save", [qmoe.save_weights, qmoe.save_lora])
def test_a_single_file_replaces_only_its_own_kind(save, models, tmp_path):
    qmoe.save(models[0], tmp_path)
    qmoe.add_lora(models[0])
    other = qmoe.save_lora if save is qmoe.save_weights else qmoe.save_weights
    other(models[0], tmp_path / "other.safetensors")
    before = contents(tmp_path)
    for name in (*before, "model.safetensors"):
        with pytest.raises(FileExistsError, match=r"something other than|would hide"):
            save(models[0], tmp_path / name)
    assert contents(tmp_path) == before

    (tmp_path / "own.safetensors").touch()
    (left := tmp_path / ".own.safetensors.qmoe-save" / "killed").mkdir(parents=True)
    (left / "own.safetensors").touch()
    for _ in range(2):
        save(models[0], tmp_path / "own.safetensors")
    assert not hidden(tmp_path)


def spoil(name, value):
    def change(model):
        tensor = model.get_parameter(name).data
        (tensor.view(torch.uint8) if isinstance(value, int) else tensor).view(-1)[0] = value

    return change


DOWN = "layers.0.mlp.experts.down_proj"


@pytest.mark.filterwarnings("ignore:.*only qmoe will read")
@pytest.mark.parametrize(
    ("scheme", "change", "message"),
    [
        (None, spoil("norm.weight", torch.nan), r"model\.norm\.weight: holds NaN"),
        (None, spoil(DOWN, torch.inf), r"output_linear\.weight: holds NaN or infinity"),
        ("w8a8", spoil(f"{DOWN}.antiquant_scale", torch.inf), "scale: stands for NaN"),
        ("fp8", spoil(f"{DOWN}.weight", 0x7F), r"down_proj\.weight: holds NaN"),
        ("hif8", spoil(f"{DOWN}.weight", 0x80), "codes: holds NaN"),
        ("mxfp4", spoil(f"{DOWN}.antiquant_scale", 254), "scale: stands for NaN"),
        (None, lambda m: m._side_files.update({"vocab.json": bytes(10**5)}), "the limit is"),
    ],
)
def test_what_load_would_refuse_is_not_saved(scheme, change, message, tmp_path, monkeypatch):
    monkeypatch.setattr(_source, "LARGEST_FILE", 50_000)
    model = decoder()
    if scheme:
        qmoe.quantize(model, scheme)
    qmoe.save(model, tmp_path)
    before = contents(tmp_path)
    change(model)
    with pytest.raises(ValueError, match=f"model: is not saved, since .*{message}"):
        qmoe.save(model, tmp_path)
    assert (contents(tmp_path), hidden(tmp_path)) == (before, [])


def test_a_model_beyond_loads_limits_is_not_saved(tmp_path):
    config = DecoderConfig(**SIZES, num_layers=1, num_experts=2, top_k=1, head_dim=2048)
    with pytest.raises(ValueError, match=r"would not load: config\.json: head_dim is 2048"):
        qmoe.save(Decoder(config), tmp_path / "model")


@posix
def test_a_model_may_have_more_shards_than_a_process_has_descriptors(tmp_path, monkeypatch):
    import resource

    monkeypatch.setattr(_save, "_SHARD_BYTES", 1)
    qmoe.quantize(model := decoder(8), "w8a8")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = max(map(int, os.listdir("/dev/fd"))) + 2 * _tensors._MOST_OPEN
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, limits[1]))
    try:
        for _ in range(2):
            qmoe.save(model, tmp_path)
        assert_same_model(qmoe.load(tmp_path), model)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(list(tmp_path.glob("*.safetensors"))) > 6 * _tensors._MOST_OPEN


def test_a_save_during_a_load_does_not_mix_two_models(models, tmp_path, monkeypatch):
    monkeypatch.setattr(_tensors, "_MOST_OPEN", 1)
    qmoe.save(models[0], tmp_path)
    once = [models[1]]
    with pytest.raises(ValueError, match="was changed while it was being read"):
        qmoe.load(tmp_path, progress=lambda *_: once and qmoe.save(once.pop(), tmp_path))


@pytest.mark.parametrize(
    ("owner", "step"), [(_load, "read_side_files"), (_tensors.TensorFiles, "_add")]
)
def test_nor_does_a_save_while_a_load_opens_its_files(owner, step, models, tmp_path, monkeypatch):
    qmoe.save(models[0], tmp_path)
    if step == "_add":  # so that the configs are equal, and only the weights tell
        models[1]._side_files = models[0]._side_files
    once, call = [models[1]], getattr(owner, step)

    def then_save(*args):
        found = call(*args)
        if once:
            qmoe.save(once.pop(), tmp_path)
        return found

    monkeypatch.setattr(owner, step, then_save)
    with pytest.raises(ValueError, match="was changed while it was being read"):
        qmoe.load(tmp_path)


def test_the_whole_tokenizer_travels_and_the_config_names_nothing_absent(tmp_path):
    source = shutil.copytree(FIXTURES / "ct-w8a8", tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    tokenizer = {
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["own_words.Words", null]}}',
        "own_words.py": "from .tools import x\nfrom .absent import y",
        "tools.py": "from .own_words import z",
        **dict.fromkeys(["tiktoken.model", "tekken.json", "tokenizer.model.v3"], "x"),
        "additional_chat_templates/rag.jinja": "x",
    }
    for name, text in (tokenizer | {"modeling.py": "", "README.md": ""}).items():
        (source / name).write_text(text)
    (source / "model.safetensors").rename(source / "named.safetensors")
    absent = {"auto_map": {"AutoModel": "modeling.M"}, "transformers_weights": "named.safetensors"}
    edit_config(source, lambda config: config.update(absent, num_nextn_predict_layers=1))

    qmoe.save(qmoe.load(source), tmp_path / "out")
    saved = contents(tmp_path / "out")
    config = json.loads(saved.pop("config.json"))
    assert (config.keys() & absent, config["num_nextn_predict_layers"]) == (set(), 0)
    del saved["model.safetensors"], saved["generation_config.json"]
    assert saved == {name: text.encode() for name, text in tokenizer.items()}


@pytest.mark.parametrize("wrap", [qmoe.capture, lambda m: torch.compile(m, backend="eager")])
def test_a_wrapped_decoder_is_saved_as_itself(wrap, models, tmp_path):
    qmoe.save(wrap(models[2]), tmp_path)
    assert which(models, tmp_path) is models[2]
