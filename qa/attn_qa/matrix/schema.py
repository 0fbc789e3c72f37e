"""The records as a JSON Schema, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from attn_qa.model.matrix import Matrix


class _ForYaml(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        # A field may be left out, but the loader refuses one with no value.
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().default_schema(schema)
        return {key: value for key, value in generated.items() if value is not None}


def json_schema() -> dict[str, Any]:
    generated = Matrix.model_json_schema(schema_generator=_ForYaml)
    return {"$schema": _ForYaml.schema_dialect, **generated, "patternProperties": {"^x-": {}}}
