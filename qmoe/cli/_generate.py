"""`qmoe generate` and `qmoe chat`."""

import codecs
import contextlib
import dataclasses
import json
import sys
from argparse import Namespace

from qmoe.cli._console import note
from qmoe.cli._responder import Responder
from qmoe.text import Messages


def generate(args: Namespace) -> None:
    """Answer one prompt."""
    prompt = _read_stdin() if args.prompt == "-" else args.prompt
    if not prompt.strip():
        raise ValueError("--prompt: expected some text")
    if args.raw and args.system:
        raise ValueError("--system: needs the chat template, which --raw leaves out")
    responder = Responder(args, needs_template=bool(args.system))
    if args.raw or not responder.tokenizer.can_chat:
        tokens = responder.tokenizer.encode(prompt)
    else:
        messages = [*_system_messages(args), {"role": "user", "content": prompt}]
        tokens = responder.tokenizer.encode_chat(messages)
    response = responder.respond(tokens, echo=not args.json)
    if args.json:
        print(json.dumps(dataclasses.asdict(response)))
    else:
        note(response.summary())


def chat(args: Namespace) -> None:
    """Talk with a model, which keeps its cache between turns."""
    responder, messages = Responder(args, needs_template=True), _system_messages(args)
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing)
        note("Ctrl-C stops an answer, /clear starts again, /exit or Ctrl-D leaves.")
    while True:
        try:
            line = input("\n> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if interactive:
                continue  # drops the line, as a shell does
            raise
        if line in ("/exit", "/quit"):
            return
        if line == "/clear":
            messages = _system_messages(args)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                response = responder.respond(responder.tokenizer.encode_chat(asked))
                note(response.summary())
                messages = [*asked, {"role": "assistant", "content": response.text}]
            except KeyboardInterrupt:
                note("\n[stopped; that turn is forgotten]")


def _read_stdin() -> str:
    if not hasattr(sys.stdin, "buffer"):
        return sys.stdin.read().removeprefix("\ufeff")
    data = sys.stdin.buffer.read()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    return data.decode("utf-16" if wide else "utf-8-sig", "surrogateescape")


def _system_messages(args: Namespace) -> Messages:
    return [{"role": "system", "content": args.system}] if args.system else []
