"""Lists the engines that are installed on this machine."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from ..engines import Engine, registry
from ..engines.setup import LOCAL_PATH
from ..results.base import ResultList
from ..results.engines import EngineInfo

_TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "true | false", list: "list"}


def list_engines() -> ResultList[EngineInfo]:
    loaded, problems = registry.load_all()
    return ResultList(
        _described(name, package, loaded[name]) if name in loaded else EngineInfo(name, package, problem=problems[name])
        for name, package in registry.packages().items()
    )


def _described(name: str, package: str, engine: Engine) -> EngineInfo:
    options = {key: _option(field) for key, field in engine.options_type.model_fields.items()}
    return EngineInfo(name, package, options, list(engine.suffixes), list(engine.kinds), sorted(engine.spec_keys))


def _option(field: FieldInfo) -> dict[str, Any]:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    return {"type": _type_name(field.rebuild_annotation()), "default": to_jsonable_python(default, fallback=str)}


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return "path" if LOCAL_PATH in arguments else _type_name(arguments[0])
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin in (Union, UnionType):
        return " | ".join(_type_name(argument) for argument in arguments if argument is not type(None))
    if origin is list:
        return f"list of {_type_name(arguments[0])}"
    return _TYPE_NAMES.get(origin or annotation, "table")
