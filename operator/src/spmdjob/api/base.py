"""What all the API's models share: they read and write JSON as the API server does."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel

GROUP = "spmdjob.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "SPMDJob"
PLURAL = "spmdjobs"

Json = dict[str, Any]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        validate_by_name=True,
        use_attribute_docstrings=True,
        extra="forbid",
        frozen=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)


def first_mistake(error: ValidationError) -> str:
    """In something that was stored, for a message that says where and what."""
    first = error.errors()[0]
    return f"at {'.'.join(map(str, first['loc']))}: {first['msg']}"
