"""Records a release's signatures and flags: python tests/samples/surface.py tests/samples/v4

Run it with that release on the path. Like the other samples, a record is never written again.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import qmoe
import qmoe.cli

_PROTOCOLS = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__str__"}


def parameters(function):
    """As they are written in a signature: ``["x", "*", "eps=1e-06"]``. "x/" takes no keyword."""
    words = []
    for p in inspect.signature(function).parameters.values():
        if p.kind == p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        word = str(p.replace(annotation=p.empty))
        words.append(re.sub(r" at 0x\w+", "", word) + "/" * (p.kind == p.POSITIONAL_ONLY))
    return words


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(getattr(cls, "_fields", ()))


def members(cls):
    """The public methods and properties that qmoe gives a class."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("qmoe")]
    names = {name for base in own for name, v in vars(base).items() if v is not None}
    names -= set(fields(cls))
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def describe(value):
    """A callable's parameters, or None for any other value."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return None
    return parameters(value)


def signatures():
    found = {}
    packages = [f"qmoe.{m.name}" for m in pkgutil.iter_modules(qmoe.__path__) if m.ispkg]
    for package in ["qmoe", *packages]:
        module = importlib.import_module(package)
        for name in getattr(module, "__all__", ()):
            found[f"{package}:{name}"] = describe(value := getattr(module, name))
            for member in members(value) if inspect.isclass(value) else ():
                found[f"{package}:{name}.{member}"] = describe(getattr(value, member))
    return found


def resolve(name):
    package, _, path = name.partition(":")
    value = importlib.import_module(package)
    for part in path.split("."):
        value = getattr(value, part)
    return value


def flags():
    """By "command --flag", or by "command 0" for the first positional argument."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            qmoe.cli.main([])
        except SystemExit:
            top = parse.call_args.args[0]
    (commands,) = (a for a in top._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, parser in {"qmoe": top, **commands.choices}.items():
        positional = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            for flag in action.option_strings or [positional.index(action)]:
                found[f"{command} {flag}"] = {
                    "default": None if action.default is None else str(action.default),
                    "choices": action.choices and list(action.choices),
                    "required": action.required,
                    "nargs": action.nargs,
                }
    return found


def main(folder):
    found = signatures()
    classes = {name: value for name in found if inspect.isclass(value := resolve(name))}
    record = {
        "signatures": found,
        "fields": {name: fields(cls) for name, cls in classes.items() if fields(cls)},
        "flags": flags(),
    }
    sections = (
        f'"{title}": {{\n'
        + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in rows.items())
        + "\n}"
        for title, rows in record.items()
    )
    (folder / "surface.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
