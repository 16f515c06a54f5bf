"""A script that prints the numbers of arguments that a package's names take, as JSON: python vendor_api.py MODULE

Compiled extensions give their signatures only in docstrings. A name that is no function has no entry in its list.
"""

import importlib
import inspect
import json
import re
import sys


def documented(name, doc, is_method):
    """Yields each overload's least and most arguments, from its docstring.

    pybind11 writes `f(self: T, a: int = 0) -> R`, and Boost `f( (T)self [, (int)a=0]) -> R`.
    """
    for listed in re.findall(rf"^(?:\d+\. )?{name}\((.*)\) -> ", doc, re.MULTILINE):
        boost = re.search(r"\(\w+\)\w", listed)
        while (flat := re.sub(r"\([^()]*\)|<[^<>]*>" + ("" if boost else r"|\[[^\[\]]*\]"), "", listed)) != listed:
            listed = flat
        parts = [part for part in re.split(r"[,\[\]]", listed) if part.strip()]
        required = [part for part in listed.partition("[")[0].split(",") if part.strip() and "=" not in part]
        self_count = is_method and bool(re.match(r"\s*(self\b|arg1\b)", listed))
        yield [len(required) - self_count, len(parts) - self_count]


def arities(name, value, is_method=False):
    if inspect.isclass(value):
        name, value, is_method = "__init__", value.__init__, True
    if overloads := list(documented(name, value.__doc__ if isinstance(value.__doc__, str) else "", is_method)):
        return overloads
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [[sum(parameter.default is parameter.empty for parameter in parameters), len(parameters)]]


def describe(module):
    api = {}
    for name in dir(module):
        value = getattr(module, name, None)
        api[name] = arities(name, value)
        for member in dir(value) if inspect.isclass(value) else []:
            api[f"{name}.{member}"] = arities(member, inner := getattr(value, member, None), True)
            if getattr(inner, "fset", None):
                api[f"{name}.{member}="] = []
            for nested in dir(inner) if inspect.isclass(inner) and member[0] != "_" else []:
                api[f"{name}.{member}.{nested}"] = []
        # Some callbacks are only in the example of their class's docstring.
        for callback, listed in (
            re.findall(r"def (\w+)\(self(.*)\)", value.__doc__ or "") if inspect.isclass(value) else []
        ):
            api[f"{name}.{callback}"] = api.get(f"{name}.{callback}") or [[listed.count(",")] * 2]
    return api


if __name__ == "__main__":
    print(json.dumps(describe(importlib.import_module(sys.argv[1]))))
