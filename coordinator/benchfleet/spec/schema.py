"""A JSON Schema of specs, for editors. It is generated from the classes that check them, but is more lenient."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from ..engines import registry
from .checks import JobKeys, PointKeys

Schema = dict[str, Any]


class _AsTyped(GenerateJsonSchema):
    """A schema generator that allows values as a user types them, before they are converted."""

    def function_before_schema(self, schema: Any) -> Schema:
        """Also allows what the key's validator converts, such as `5s`, `1x3x224x224` or a lone item."""
        if schema["function"]["function"].__name__ == "parse_duration":
            return {"type": ["string", "number"], "description": "A time with its unit, such as 200ms or 5s"}
        return {"anyOf": [self.generate_inner(schema["schema"]), {"type": ["string", "number", "boolean", "array"]}]}

    def nullable_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])  # TOML has no null

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(kind: type[BaseModel]) -> Schema:
    """Returns a class's schema with its references inlined. No key is required, since a case or a flag may give it."""
    schema = kind.model_json_schema(schema_generator=_AsTyped)

    def inlined(value: Any, keys_are_names: bool = False) -> Any:
        if isinstance(value, list):
            return [inlined(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "$ref" in value:
            return inlined(schema["$defs"][value["$ref"].rpartition("/")[2]])
        dropped = () if keys_are_names else ("$defs", "required", "title", "default")
        return {key: inlined(item, key == "properties") for key, item in value.items() if key not in dropped}

    return dict(inlined(schema))


def generate() -> Schema:
    """Returns the schema of a spec, with the options of every engine."""
    engines, _ = registry.load_all()
    point = schema_of(PointKeys)["properties"] | {"engine": {"enum": list(engines)}, "sweep": {"type": "object"}}
    point["options"] = {
        "anyOf": [{**schema_of(engine.options_type), "title": name} for name, engine in engines.items()]
    }
    shared = {key: {"$ref": f"#/properties/{key}"} for key in point}
    case = {
        "type": "object",
        "properties": {"case": {"type": ["string", "number"]}, **shared},
        "additionalProperties": False,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A benchfleet spec",
        "type": "object",
        "properties": {**schema_of(JobKeys)["properties"], **point, "case": {"type": "array", "items": case}},
        "additionalProperties": False,
    }
