"""Generates the reference in docs/python.md from the API's docstrings: `python tests/reference.py`."""

import dataclasses
import inspect
from pathlib import Path

import benchfleet

PAGE = Path(__file__).parent.parent / "docs/python.md"
MARKER = "<!-- The rest is generated from the docstrings, by `python tests/reference.py`. -->\n"
COMMON = {"ok", "exit_status", "to_dict", "to_pandas"}


def signature(name, function):
    """Returns a call with its defaults and its return type. The parameters' types would drown it."""
    whole = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    bare = inspect.Signature([parameter for parameter in parameters if parameter.name != "self"])
    returned = f" -> {whole.return_annotation}" if isinstance(whole.return_annotation, str) else ""
    return f"{name}{bare}{returned}".replace("'", '"')


def one_line(documented):
    return " ".join(inspect.getdoc(documented).split())


def members(kind):
    return {name: member for name, member in vars(kind).items() if not name.startswith("_")}


def described_type(name, kind):
    text = one_line(kind)
    if dataclasses.is_dataclass(kind):
        text += " Fields: " + ", ".join(f"`{field.name}`" for field in dataclasses.fields(kind)) + "."
    for key, member in members(kind).items():
        is_function = inspect.isfunction(member)
        if (
            (is_function or hasattr(member, "__get__"))
            and member.__doc__
            and (key not in COMMON or name in ("Result", "Job"))
        ):
            text += f"\n  - `{signature(key, member) if is_function else key}`: {one_line(member)}"
    return f"- **`{name}`**: {text}\n"


def reference():
    public = {name: getattr(benchfleet, name) for name in benchfleet.__all__}
    types = {name: kind for name, kind in public.items() if isinstance(kind, type) and kind is not benchfleet.Client}
    errors = {name: kind for name, kind in types.items() if issubclass(kind, Exception)}
    results = {name: kind for name, kind in types.items() if issubclass(kind, benchfleet.Result)}
    parts = {name: kind for name, kind in types.items() if name not in errors | results}
    lines = ["\n## Reference\n", f"### Client\n\n{inspect.getdoc(benchfleet.Client)}\n"]
    for name, function in {"benchfleet.connect": benchfleet.connect, **members(benchfleet.Client)}.items():
        lines.append(f"**`{signature(name, function)}`**\n\n{inspect.getdoc(function)}\n")
    for title, kinds in ("Result types", results), ("Parts of results", parts), ("Error types", errors):
        lines.append(f"### {title}\n\n" + "".join(described_type(name, kind) for name, kind in kinds.items()))
    return "\n".join(lines)


def page():
    """Returns docs/python.md as it should be."""
    return PAGE.read_text().partition(MARKER)[0] + MARKER + reference()


if __name__ == "__main__":
    PAGE.write_text(page())
