"""What the matrix's records share. Their docstrings become the JSON Schema's descriptions."""

from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Named(Record):
    """A record that stands under its name in a mapping. The loader fills the name in."""

    name: SkipJsonSchema[str] = Field(default="", exclude=True)
