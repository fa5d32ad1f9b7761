"""The examples, the benchmarks and the manual's code all run."""

import ast
import dataclasses
import itertools
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.helpers import needs_kernels
from support.hybrids import reference_model

import qmoe

ROOT = Path(__file__).parent.parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(script, *arguments):
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_build_moe():
    assert run("examples/build_moe.py").endswith("picked two, and told them to go.\n")


def test_quantize_checkpoint_then_generate(tiny_folder, tmp_path):
    out = run("examples/quantize_checkpoint.py", tiny_folder, tmp_path / "q", "--scheme", "w8a8")
    assert "Identical logits after reloading: True" in out
    out = run("examples/generate.py", tmp_path / "q", "--prompt", "Hi", "--max-new-tokens", 5)
    assert re.search(r"5 tokens, [\d.]+ tokens/s", out)


def test_run_quantized(tiny_folder, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "gptq-v2", tmp_path / "gptq")
    shutil.copy(tiny_folder / "tokenizer_config.json", folder)
    shutil.copy(tiny_folder / "tokenizer.json", folder)
    # The prompt's tokens are among the first 32, which are all that this model has.
    out = run("examples/run_quantized.py", folder, "--prompt", "1+2", "--max-new-tokens", 5)
    assert "Layers with w4a16-asym-fp16 experts: 1" in out
    assert out.partition("> 1+2")[2].strip()


def torchrun(script, *arguments):
    options = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"
    command = [sys.executable, "-m", "torch.distributed.run", *options, ROOT / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_expert_parallel(tiny_folder):
    out = torchrun("examples/expert_parallel.py", tiny_folder, "--max-new-tokens=5", "--tokens=own")
    for line in ("rank 0: 2 of 5 experts", "rank 1: 3 of 5 experts", "[rank 1: 5 tokens"):
        assert line in out


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_parallel_benchmark(tiny_folder):
    assert "| 2, `own` |" in torchrun(
        "benchmarks/parallel.py", "--model", tiny_folder, "--rounds=1"
    )


def test_the_loading_benchmark(tmp_path):
    out = run("benchmarks/loading.py", tmp_path / "model", "--small", "--rounds", 1)
    assert '| `w4a16-g128-fp16`, `activations="int8"` |' in out


# As ik_llama.cpp's: faster with flash attention, and decoding faster still on a quantized cache.
PEER = """
import json, sys
option = dict(zip(sys.argv, sys.argv[1:])).get
rate, small = 7.0 if option("-fa") == "1" else 5.0, option("-ctk") == "q8_0"
tests = [{"n_prompt": int(option("-p", 0)), "avg_ts": 10 * rate}, {"n_prompt": 0, "avg_ts": rate}]
if option("-gp"):
    tests = [{"avg_ts": rate + 2 * small}]
    print(f"prompt eval time = 1000.00 ms / {int(rate) * 10 - 20 * small} tokens", file=sys.stderr)
print(json.dumps(tests))
"""


def program(path, code):
    path.write_text(f"#!{sys.executable}\n{code}")
    path.chmod(0o755)
    return path


@pytest.fixture
def peer(tmp_path):
    return program(tmp_path / "llama-bench", PEER)


def claim_perplexity(peer, value):
    line = f"Final estimate: PPL over 1 chunks for n_ctx=512 = {value} +/- 0.1"
    program(peer.with_name("llama-perplexity"), f"print({line!r})")


@needs_kernels
def test_the_recurrent_benchmark(peer, tmp_path):
    reference_model("qwen3_5_moe_text").save_pretrained(tmp_path / "model")
    model = "--model", tmp_path / "model", "--gguf", peer, "--llama-bench", peer
    out = run("benchmarks/recurrent.py", *model, "--rounds", 1, "--tokens", 3, "--threads", 1)
    assert re.search(r"\| decode \| .* \| 7.0 ", out)
    assert "| 4.39 and 4.39 |" in out


@needs_kernels
def test_the_speed_benchmark(tiny_folder, peer, tmp_path):
    (text := tmp_path / "text.txt").write_text("A few words, again and again. " * 30)
    claim_perplexity(peer, qmoe.evaluate(qmoe.load(tiny_folder, "w4a8"), text).perplexity * 1.1)
    sizes = "--rounds", 1, "--long-rounds", 2, "--prompt-tokens", 8, "--new-tokens", 3
    long = "--context", 9, "--cache-dtype", "int8"
    peers = "--llama-bench", f"best={peer}", "--llama-bench", f"told={peer} -fa 0", "--text", text
    model = "--model", tiny_folder, "--schemes", "w4a8", "--gguf", f"w4a8={peer}"
    parts = "--parts", "limits", "models", "overheads"
    run("benchmarks/speed.py", "--out", tmp_path, *parts, *sizes, *long, *peers, *model)
    tables = re.sub(
        r"(tokens|decode|sequences) \| [\d.]+", r"\1", (tmp_path / "speed.md").read_text()
    )
    for expected in (
        "| Reading memory, GB/s |",
        "| prefill, 8 tokens | best | -fa 1 | 70.0 |",
        "| decode | best | -fa 1 | 7.0 |",
        "| decode | told |  | 5.0 |",
        "int8 cache | prefill, 9 tokens | best | -fa 1 | 70.0 |",
        "| decode after 9 tokens | best | -fa 1 -ctk q8_0 -ctv q8_0 | 9.0 |",
        "| decode, 8 sequences |  |",
        "| Python in a decode, % |",
    ):
        assert expected in tables
    assert ">w4a8, 9 tokens, int8 cache<" in (tmp_path / "speed.svg").read_text()


@pytest.mark.parametrize("claimed", [153000.0, 11.5, 6.0, "nan", None])
def test_a_peer_that_computes_another_model_is_refused(claimed, peer, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from engines import Peer

    if claimed:
        claim_perplexity(peer, claimed)
    with pytest.raises(SystemExit, match="where qmoe's is 8.62" if claimed else "is missing"):
        Peer(str(peer), "model.gguf", 1).check("text.txt", 8.62)


@needs_kernels
def test_the_expert_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import experts
    import machine

    monkeypatch.setattr(experts, "FEWEST_WEIGHTS", 100_000)
    monkeypatch.setattr(machine, "PRODUCTS", 100_000)
    with torch.inference_mode():
        cells = experts.beside_floats(shape := experts.Shape(4, 64, 32, 2), rounds=1)
        shares = experts.shares_of_limit(shape, "w8a8", machine.Limits(1), rounds=1)
    assert [share > 0 for share in shares] == [True] * 6
    assert set(cells) == set(itertools.product(experts.SCHEMES, experts.TOKENS))
    assert all(value > 0 for value in cells["w4a8", 1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_mapped_benchmark(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import mapped

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 32, "num_heads": 4}
    monkeypatch.setattr(mapped, "QWEN3", dataclasses.replace(mapped.QWEN3, **sizes))
    for flag in "--layers=2", "--rounds=1":
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "model"), "--tokens=4", flag])
        mapped.main()
    out = capsys.readouterr().out
    assert out.count("2 layers and") == out.count("| 3 to 4 |") == 2
    assert "The same logits as when it is read: True" in out


@needs_kernels
def test_the_threads_benchmark(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import threads

    assert threads.Stage(0, "", 1, [3, 1, 1, 2], repeats=2).time_on(2, barrier=1) == 10
    # With AVX-512, a router of 32 experts would be one task, and so need no barrier.
    sizes = {"vocab_size": 256, "intermediate_size": 64, "num_experts": 64}
    small = dataclasses.replace(threads.MODELS["Granite"], **sizes)
    monkeypatch.setattr(threads, "MODELS", {"Small": small})
    monkeypatch.setattr(sys, "argv", ["", "--contexts", "64", "--rounds", "1", "--calls"])
    threads.main()
    # Six barriers in each of 24 layers, and the head's.
    assert re.search(r"\| Small \| 64 \| [\d.]+ ms \| 145 \|", capsys.readouterr().out)


@needs_kernels
def test_the_own_model_benchmark(tiny_folder):
    out = run("benchmarks/capture.py", "--model", tiny_folder, "--rounds", 1, "--threads", 1)
    assert re.search(r"\| Captured \| [\d.]+ ms \| [\d.]+x \|", out)


def test_long_context():
    out = run("examples/long_context.py", "--tokens", 2100, "--steps", 2)
    assert "Refused: cache: " in out
    assert "lengths=[2230, 128]" in out


def test_finetune_lora(tiny_folder, tmp_path):
    (tmp_path / "text").write_text("Some words to learn.")
    files = "--text", tmp_path / "text", "--output", tmp_path / "lora.safetensors"
    losses = re.findall(r"loss ([\d.]+)", run("examples/finetune_lora.py", tiny_folder, *files))
    assert float(losses[-1]) < float(losses[0])


def test_finetune_peft(tiny_folder, tmp_path, monkeypatch, capsys):
    options = "--steps", 4, "--learning-rate", 0.01, "--output", tmp_path
    monkeypatch.setattr(sys, "argv", list(map(str, ["", tiny_folder, *options])))
    with pytest.warns(UserWarning, match="only part of the update"):  # by plain rounding
        runpy.run_path(str(ROOT / "examples" / "finetune_peft.py"))
    ours, plain = map(float, re.findall(r"keeps ([\d.]+)%", capsys.readouterr().out))
    assert ours > 80 > plain


def test_the_ascend_example_equals_the_fused_layer():
    out = run("examples/ascend_moe.py", "--tokens=3", "--hidden=96", "--intermediate=40")
    assert float(re.search(r"differ by ([\d.]+)%", out)[1]) < 0.5


@needs_kernels
def test_the_ascend_benchmark():
    assert "Gradient accumulation" in run("benchmarks/ascend.py", "--small", "--rounds", 1)


def test_the_operator_benchmark():
    assert "decode step" in run("benchmarks/operators.py", "--small", "--rounds", 1)


def test_benchmarks(tiny_folder):
    model = "--model", tiny_folder, "--schemes", "w8a8"
    assert "| unquantized | 1 MB | 32.00 | 0.0000 |" in run(
        "benchmarks/quality.py", ROOT / "README.md", "--length", 32, *model
    )
    brief = "--rounds", 1, "--prompt-tokens", 8, "--new-tokens", 4
    assert "| `nvfp4` | `w4a8` |" in run("benchmarks/formats.py", *brief, *model[:2])
    if sys.platform == "linux":
        assert "| `w8a8` | 0 MB |" in run("benchmarks/memory.py", *model)


MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


PAGES = [
    pytest.param(page, id=page.name, marks=[needs_kernels] if page.stem == "capture" else [])
    for page in MANUAL
    if page != TUTORIAL and blocks(page, "python")
]


@pytest.mark.parametrize("page", PAGES)
def test_the_manual(page, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sample.txt", "held-out.txt"):
        (tmp_path / name).write_bytes((ROOT / "README.md").read_bytes()[:1100])
    code = "\n".join(blocks(page, "python"))
    names = {}
    exec(code.replace(GRANITE, tiny_folder.as_posix()), names)
    assert names["qmoe"] is qmoe


@needs_kernels
def test_the_tutorial_is_its_example_and_prints_what_it_shows(capsys):
    example = ROOT / "examples" / "hybrid_moe.py"
    _docstring, *statements = ast.parse(example.read_text("utf-8")).body
    on_page = ast.parse("\n".join(blocks(TUTORIAL, "python"))).body
    assert list(map(ast.unparse, on_page)) == list(map(ast.unparse, statements))

    runpy.run_path(str(example))
    assert capsys.readouterr().out == "".join(blocks(TUTORIAL, "text"))


def test_the_anatomy_quotes_the_source():
    page = ROOT / "docs" / "anatomy.md"
    files = re.findall(r"\]\((\.\./qmoe/.*?)\)", page.read_text("utf-8"))
    source = " ".join(" ".join((page.parent / f).read_text("utf-8") for f in files).split())
    excerpts = [" ".join(block.split()) for block in blocks(page, "(?:py|cpp)")]
    assert excerpts
    assert [excerpt for excerpt in excerpts if excerpt not in source] == []


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_links_resolve(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render"]()


def test_the_api_reference_is_current(reference):
    current = (ROOT / "docs" / "api.md").read_text("utf-8") == reference
    assert current, "docs/api.md is stale; run python docs/make_api.py"


def test_the_api_reference_has_every_public_name(reference):
    for package in (qmoe, qmoe.cache, qmoe.formats, qmoe.functional, qmoe.layers, qmoe.npu):
        for name in package.__all__:
            if not isinstance(getattr(package, name), type(qmoe)):
                assert f"`{package.__name__}.{name}`" in reference
    assert "advance(count: int, /, **states: Tensor) -> None" in reference
    assert "lengths: list[int]  # a property" in reference  # inherited from a private class
    assert "- `rotary_dim`: " in reference
