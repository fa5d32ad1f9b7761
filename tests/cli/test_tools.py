"""lm-evaluation-harness and transformers' server, on a packed folder."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

import qmoe
from qmoe.hf import from_pretrained
from qmoe.layers import QuantGroupedExperts

pytestmark = [pytest.mark.recipe, pytest.mark.filterwarnings("ignore::UserWarning")]
QUESTIONS = ["Hi", "What is the capital of France?", "Count to ten"]


@pytest.fixture(scope="module")
def packed(tiny_folder, tmp_path_factory):
    qmoe.save(qmoe.load(tiny_folder, "w4a8"), folder := tmp_path_factory.mktemp("packed"))
    return folder


@contextlib.contextmanager
def serving(folder, *options):
    """A client of a new server, and what that logged until it was ready."""
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "qmoe", "serve", folder, f"--port={port}", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while "Uvicorn running" not in log:
                log += (line := server.stderr.readline())
                assert line, log
            transport = openai.DefaultHttpxClient(trust_env=False)  # or a proxy might be asked
            address = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=address, api_key="-", http_client=transport) as client:
                yield client, log
        finally:
            server.terminate()


def test_the_server_answers_as_the_packed_model_does(packed):
    decoder, tokenizer = qmoe.load(packed), AutoTokenizer.from_pretrained(packed)
    with serving(packed, "--device=cpu") as (client, log):
        assert "layers are packed, as w4a8" in log
        assert "running on http://127.0.0.1:" in log
        for question in QUESTIONS:
            ids = tokenizer.encode(f"[user]{question}<end>[assistant]")
            tokens = list(map(int, qmoe.generate(decoder, ids, 8)))
            expected = tokenizer.decode(tokens, skip_special_tokens=True)
            request = {"model": str(packed), "max_tokens": 8, "temperature": 0}
            request["messages"] = [{"role": "user", "content": question}]
            reply = client.chat.completions.create(**request)
            assert reply.choices[0].message.content == expected
            assert reply.usage.completion_tokens == len(tokens)
            chunks = client.chat.completions.create(**request, stream=True)
            streamed = "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)
            # The server holds back bytes that might yet become a character.
            assert streamed.rstrip("\ufffd") == expected.rstrip("\ufffd") != ""


def test_the_server_maps_a_folder(packed, run, tmp_path):
    status, _, err = run("serve", packed, "--mmap")
    assert (status, "--target mmap" in err) == (1, True)
    qmoe.convert(packed, tmp_path, target="mmap")
    with serving(tmp_path, "--device=cpu", "--mmap") as (client, log):
        assert "layers are packed, as w4a8" in log
        assert "and mapped" in log
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert client.chat.completions.create(model=str(tmp_path), **request).usage.total_tokens


def test_the_server_refuses_another_quantizer(packed, run):
    status, _, err = run("serve", packed, "--quantization=bnb-4bit")
    assert (status, "--quantization: is bitsandbytes'" in err) == (1, True)


@pytest.mark.parametrize("given", ["model", "folder"])
def test_lm_eval_scores_the_packed_model(given, packed, tmp_path):
    """In padded batches, against the decoder on one text at a time."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [{"question": q, "choices": ["Yes", "Paris, I think"], "label": 0} for q in QUESTIONS]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"task": "local", "dataset_path": "json", "test_split": "train"}
    task["dataset_kwargs"] = {"data_files": str(data), "cache_dir": str(tmp_path / "cache")}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    source = from_pretrained(packed) if given == "model" else str(packed)
    harness = HFLM(source, device="cpu", batch_size=4)
    assert isinstance(harness.model.model.layers[0].block_sparse_moe.experts, QuantGroupedExperts)
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
    found = simple_evaluate(harness, tasks=["local"], task_manager=tasks, bootstrap_iters=0)

    decoder, encode = qmoe.load(packed), AutoTokenizer.from_pretrained(packed).encode
    for row, sample in zip(rows, found["samples"]["local"], strict=True):
        for choice, (score, _) in zip(row["choices"], sample["filtered_resps"], strict=True):
            ids = torch.tensor(encode(f"{row['question']} {choice}"))
            scores = decoder(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
            assert score == pytest.approx(float(scores[-len(choice) - 1 :].sum()), abs=0.01)
