"""Writes the reference at the end of configuration.md and cli.md from the code. Run it with `make docs`."""

import textwrap
from collections import Counter
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from typer.main import get_command

from transom.cli.main import make_app
from transom.config import schema
from transom.config.export import toml_value
from transom.window.settings import Budget

MARK = "<!-- `make docs` writes the rest of this page from the code. -->"
FOLDER = Path(__file__).parent
WIDTH = 130

# The heading, the table's model, the model whose keys another section lists, and a note.
SECTIONS = [
    ("[upstream]", schema.Upstream, None, "A table `[upstreams.NAME]` has the same keys, and must have a `url`."),
    ("[budget]", Budget, None, "[How it works](how-it-works.md#the-budget) explains the limit and the room."),
    ('[models."PATTERN"]', schema.Model, Budget, "This table takes any key of `[budget]`, and also these."),
    ("[server]", schema.Server, None, ""),
    ("[store]", schema.Store, None, ""),
    ("[rollout]", schema.Rollout, None, ""),
    ("[keys.NAME]", schema.Key, None, ""),
]
KINDS = {bool: "boolean", int: "integer", float: "number", str: "text", list: "list of text", dict: "table"}


def kind(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return kind(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(kind(argument) for argument in arguments if argument is not type(None))
    return KINDS[origin or annotation]


def wrapped(text, indent=""):
    words = " ".join(text.split())
    return textwrap.fill(words, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def listing(entries):
    return "\n".join(wrapped(f"- {label}: {meaning}", "  ") for label, meaning in entries)


def default_or_kind(field):
    if field.default_factory or field.default is None:
        return kind(field.annotation)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    values = [field.default, *(choice for choice in choices if choice != field.default)]
    return ", ".join(f"`{toml_value(value)}`" for value in values)


def long_string(key, text):
    """As TOML, in which a backslash at the end of a line joins it to the next."""
    lines = f'{key} = """{text}"""'.splitlines()
    return "\n".join(" \\\n  ".join(textwrap.wrap(line, WIDTH - 4, break_on_hyphens=False)) for line in lines)


def settings():
    for heading, model, parent, note in SECTIONS:
        fields = {
            key: field for key, field in model.model_fields.items() if not parent or key not in parent.model_fields
        }
        for key, field in fields.items():
            assert field.description, f"{model.__name__}.{key} needs a docstring"
        yield f"## `{heading}`"
        yield note
        yield listing((f"`{key}` ({default_or_kind(field)})", field.description) for key, field in fields.items())
    texts = {key: field.default_factory() for key, field in Budget.model_fields.items() if field.default_factory}
    yield "## Default texts"
    yield "\n".join(["```toml", "[budget]", *(long_string(key, text) for key, text in texts.items()), "```"])


def leaves(command, path):
    if not (children := getattr(command, "commands", None)):
        yield path, command
        return
    for name, child in children.items():
        yield from leaves(child, f"{path} {name}")


def entry(parameter):
    value = "|".join(type(parameter.default)) if isinstance(parameter.default, Enum) else parameter.metavar
    if parameter.param_type_name == "argument":
        label = value or parameter.name.upper()
    elif parameter.is_flag:
        label = "/".join(parameter.opts + parameter.secondary_opts)
    else:
        label = f"{parameter.opts[0]} {value or 'N'}"
    return f"`{label}`", parameter.help + (f" Default: {parameter.default}." if parameter.default else "")


def commands():
    found = dict(leaves(get_command(make_app()), "transom"))
    uses = Counter(entry(parameter) for command in found.values() for parameter in command.params)
    yield "## Shared arguments"
    yield listing(one for one, count in uses.items() if count > 1)
    for path, command in found.items():
        shared = [one for one in command.params if uses[entry(one)] > 1]
        names = ", ".join(f"`{one.metavar if one.param_type_name == 'argument' else one.opts[0]}`" for one in shared)
        yield f"## {path}"
        yield wrapped(command.help)
        own = [entry(one) for one in command.params if one not in shared]
        yield listing([*own, ("Shared arguments", f"{names}.")] if shared else own)


def pages():
    """Each page as it should be: its own introduction, then the reference."""
    references = {"configuration.md": settings(), "cli.md": commands()}
    for name, blocks in references.items():
        introduction = (FOLDER / name).read_text("utf-8").partition(MARK)[0]
        yield FOLDER / name, introduction + "\n\n".join([MARK, *filter(None, blocks)]) + "\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
