"""Writes the reference at the end of configuration.md and cli.md from the code. Run it with `make docs`."""

import inspect
from enum import Enum
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from typer.main import get_command

from transom.cli.main import make_app
from transom.config import schema
from transom.config.export import toml_value
from transom.config.sources import variables
from transom.window.settings import Budget

MARK = "<!-- `make docs` writes the rest of this page from the code. -->"
FOLDER = Path(__file__).parent

# The heading, the table's name in variables, its model, and the model whose keys another section lists.
SECTIONS = [
    ("[upstream]", "upstream", schema.Upstream, None, "`[upstreams.NAME]` has the same keys, and needs its `url`."),
    ("[budget]", "budget", Budget, None, "W is the model's context window."),
    ('[models."PATTERN"]', "models", schema.Model, Budget, "Any `[budget]` key, and these."),
    ("[server]", "server", schema.Server, None, ""),
    ("[store]", "store", schema.Store, None, ""),
    ("[rollout]", "rollout", schema.Rollout, None, ""),
    ("[keys.NAME]", "keys", schema.Key, None, ""),
]
KINDS = {bool: "boolean", int: "integer", float: "number", str: "text", list: "list of text", dict: "table"}


def kind(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is Annotated:
        return kind(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(kind(argument) for argument in arguments if argument is not type(None))
    return KINDS[origin or annotation]


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in line) + " |" for line in lines
    )


def settings():
    names = {location: variable for variable, location in variables().items()}
    for heading, name, model, parent, note in SECTIONS:
        rows = []
        for key, field in model.model_fields.items():
            if parent and key in parent.model_fields:
                continue
            assert field.description, f"{model.__name__}.{key} needs a docstring"
            default = "" if field.default_factory or field.default is None else f"`{toml_value(field.default)}`"
            variable = [f"`{names[name, key]}`"] if (name, key) in names else []
            rows.append([f"`{key}`", kind(field.annotation), default, field.description, *variable])
        yield f"## `{heading}`"
        yield note
        yield table(["Key", "Type", "Default", "Meaning", "Variable"][: len(rows[0])], rows)
    yield "## Default texts"
    for key, field in Budget.model_fields.items():
        if field.default_factory:
            yield f"`{key}`"
            yield f"```text\n{field.default_factory()}\n```"


def commands(command, path):
    if children := getattr(command, "commands", None):
        for name, child in children.items():
            yield from commands(child, f"{path} {name}")
        return
    rows, arguments = [], []
    for parameter in command.params:
        value = parameter.metavar
        if isinstance(parameter.default, Enum):
            value = "|".join(type(parameter.default))
        if parameter.param_type_name == "argument":
            arguments.append(label := value or parameter.name.upper())
        else:
            label = parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value or 'N'}"
        default = f" Default: {parameter.default}." if parameter.default else ""
        rows.append([f"`{label}`", parameter.help + default])
    yield f"## {path}"
    yield f"```text\n{' '.join([path, '[OPTIONS]', *arguments])}\n```"
    yield inspect.cleandoc(command.help)
    yield table(["Argument", "Meaning"], rows)


def pages():
    """Each page as it should be: its own introduction, then the reference."""
    references = {"configuration.md": settings(), "cli.md": commands(get_command(make_app()), "transom")}
    for name, blocks in references.items():
        introduction = (FOLDER / name).read_text("utf-8").partition(MARK)[0]
        yield FOLDER / name, introduction + "\n\n".join([MARK, *filter(None, blocks)]) + "\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
