"""Write api.md, the API reference, from the docstrings of every public name.

The names are those in each package's ``__all__``. Signatures are read from the source, so the page
is the same with any version of Python or torch.
"""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import qmoe

PAGE = Path(__file__).with_name("api.md")
WIDTH = 100
# Their constructors take private objects.
MADE_BY_QMOE = {"LayerCache", "PagedLayerCache", "SizePlan"}
INTRODUCTION = """\
# API reference

`python docs/make_api.py` writes this page from the docstrings, so edit those and not the page.
Everything here is public and keeps working in later releases. [Layers](layers.md#conventions)
explains the letters in shapes."""


@functools.cache
def packages() -> list[ModuleType]:
    """qmoe and its public packages, less any whose name a function has taken."""
    names = [found.name for found in pkgutil.iter_modules(qmoe.__path__) if found.name[0] != "_"]
    modules = {name: importlib.import_module(f"qmoe.{name}") for name in names}
    return [qmoe, *(module for name, module in modules.items() if getattr(qmoe, name) is module)]


def public_names() -> dict[ModuleType, dict[str, list[str]]]:
    """By package, the names that it presents, each with the other paths to the same object."""
    paths: dict[int, list[tuple[ModuleType, str]]] = {}
    for package in packages():
        for name in package.__all__:
            if not inspect.ismodule(value := getattr(package, name)):
                paths.setdefault(id(value), []).append((package, name))
    names: dict[ModuleType, dict[str, list[str]]] = {package: {} for package in packages()}
    for found in paths.values():
        source = getattr(getattr(*found[0]), "__module__", "")
        # qmoe itself comes first, and then the package that defines the object.
        package, name = next((p for p in found if source.startswith(p[0].__name__)), found[0])
        names[package][name] = [f"{p.__name__}.{n}" for p, n in found if p is not package]
    return {package: dict(sorted(own.items())) for package, own in names.items() if own}


@functools.cache
def syntax(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def call(name: str, parameters: list[str], result: str = "") -> str:
    """A signature as a block of code: on one line, or else with a line for each parameter."""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) > WIDTH:
        line = f"{name}(\n" + "".join(f"    {p},\n" for p in parameters) + f"){result}"
    return f"```py\n{line}\n```"


def parameter(name: str, annotation: ast.expr | None, default: ast.expr | None = None) -> str:
    typed = name if annotation is None else f"{name}: {ast.unparse(annotation)}"
    return typed if default is None else f"{typed} = {ast.unparse(default)}"


def parameters_of(function: Any) -> list[str]:
    a = syntax(function).args
    positional = a.posonlyargs + a.args
    defaults = [None] * (len(positional) - len(a.defaults)) + a.defaults
    found = [parameter(p.arg, p.annotation, d) for p, d in zip(positional, defaults, strict=True)]
    if a.posonlyargs:
        found.insert(len(a.posonlyargs), "/")
    if a.vararg or a.kwonlyargs:
        found.append("*" + (parameter(a.vararg.arg, a.vararg.annotation) if a.vararg else ""))
    keywords = zip(a.kwonlyargs, a.kw_defaults, strict=True)
    found += [parameter(p.arg, p.annotation, d) for p, d in keywords]
    if a.kwarg:
        found.append("**" + parameter(a.kwarg.arg, a.kwarg.annotation))
    is_method = "." in function.__qualname__ and re.match(r"(self|cls)\b", "".join(found[:1]))
    return found[1:] if is_method else found


def signature(name: str, function: Any) -> str:
    result = syntax(function).returns
    scope = inspect.unwrap(function).__globals__

    def spelled_out(match: re.Match[str]) -> str:
        """A private constant or type variable would tell the reader nothing."""
        return "Self" if isinstance(value := scope[match[0]], TypeVar) else repr(value)

    written = [*parameters_of(function), f" -> {ast.unparse(result)}" if result else ""]
    *parameters, returned = (re.sub(r"\b_[A-Z]\w*", spelled_out, part) for part in written)
    return call(name, parameters, returned)


def own_bases(cls: type) -> list[type]:
    """The class and what it inherits from within qmoe."""
    return [base for base in cls.__mro__ if base.__module__.startswith("qmoe.")]


def public_bases(cls: type) -> list[type]:
    public = {name for package in packages() for name in package.__all__}
    return [base for base in own_bases(cls)[1:] if base.__name__ in public]


def constructor(name: str, cls: type) -> str:
    if issubclass(cls, Exception):
        return call(f"class {name}", [cls.__base__.__name__])
    if not issubclass(cls, tuple) and "__dataclass_fields__" not in vars(cls):
        return call(name, parameters_of(cls.__init__))
    taken = inspect.signature(cls).parameters
    fields = {
        node.target.id: parameter(node.target.id, node.annotation, node.value)
        for base in reversed(own_bases(cls))
        for node in syntax(base).body
        if isinstance(node, ast.AnnAssign) and node.target.id in taken
    }
    kinds = {p.kind for p in taken.values()}
    return call(name, ["*"] * (kinds == {inspect.Parameter.KEYWORD_ONLY}) + [*fields.values()])


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """Public methods and properties, as their definitions stand in the source."""
    shown_elsewhere = {base for parent in public_bases(cls) for base in parent.__mro__}
    names = [
        node.name
        for base in own_bases(cls)
        if base not in shown_elsewhere
        for node in syntax(base).body
        if isinstance(node, ast.FunctionDef)
    ]
    for name in dict.fromkeys(names):
        if name == "__getitem__" or not (name.startswith("_") or name == "extra_repr"):
            yield name, inspect.getattr_static(cls, name)


def markdown(docstring: str | None) -> str:
    """Its sections, such as ``Args:``, become lists."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2])
        if title not in ("Args", "Attributes"):
            return f"**{title}:** {body}"
        items = []
        for item in re.split(r"\n(?=\S)", body.strip()):
            names, _, text = " ".join(item.split()).partition(": ")
            items.append(f"- {', '.join(f'`{n}`' for n in names.split(', '))}: {text}\n")
        return f"**{'Arguments' if title == 'Args' else title}**\n\n{''.join(items)}"

    text = inspect.cleandoc(docstring or "") + "\n"
    text = re.sub(
        r"^(Args|Attributes|Returns|Yields|Raises):\n((?: .*\n)+)", section, text, flags=re.M
    )
    return re.sub(r"::$", ":", text, flags=re.M).replace("``", "`").strip()


def describe_member(cls: type, name: str, member: Any) -> Iterator[str]:
    yield f"#### `{cls.__name__}.{name}`"
    if isinstance(member, property | functools.cached_property):
        result = syntax(member.fget if isinstance(member, property) else member.func).returns
        yield f"```py\n{parameter(name, result)}  # a property\n```"
    else:
        on_class = isinstance(member, classmethod | staticmethod)
        yield signature(f"{cls.__name__}.{name}" if on_class else name, getattr(cls, name))
    # An override without a docstring has that of qmoe's base class, but not torch's.
    docstrings = (vars(base)[name].__doc__ for base in own_bases(cls) if name in vars(base))
    yield markdown(next(filter(None, docstrings), None))


def describe(package: ModuleType, name: str, aliases: list[str]) -> Iterator[str]:
    value = getattr(package, name)
    yield f"### `{package.__name__}.{name}`"
    if inspect.isclass(value):
        if name not in MADE_BY_QMOE:
            yield constructor(name, value)
        yield markdown(value.__doc__)
        for base in public_bases(value):
            yield f"It is a subclass of `{base.__name__}`, and has its members too."
    elif inspect.isfunction(value):
        yield signature(name, value)
        yield markdown(value.__doc__)
    else:
        yield f"A constant: `{value!r}`."
    if aliases:
        yield f"Also available as {' and '.join(f'`{alias}`' for alias in aliases)}."
    for member in members(value) if inspect.isclass(value) else ():
        yield from describe_member(value, *member)


def render() -> str:
    """The whole page."""
    contents, sections = ["| Package | Names |", "|---|---|"], []
    for package, names in public_names().items():
        anchor = package.__name__.replace(".", "")
        links = ", ".join(f"[{name}](#{anchor}{name.lower()})" for name in names)
        contents.append(f"| [`{package.__name__}`](#{anchor}) | {links} |")
        sections += f"## `{package.__name__}`", markdown(package.__doc__)
        for name, aliases in names.items():
            sections += describe(package, name, aliases)
    return "\n\n".join(filter(None, [INTRODUCTION, "\n".join(contents), *sections])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
