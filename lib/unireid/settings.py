"""The base of every typed description: frozen, validated, unknown keys refused."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from unireid.errors import UserError

Share = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _over_defaults(cls, fields: Any) -> Any:
        """Part of a nested field leaves the rest as this class's default has it, not the nested class's."""
        if not isinstance(fields, Mapping):
            return fields
        defaults = {name: field.default for name, field in cls.model_fields.items() if name in fields}
        return merged(defaults, fields)

    @classmethod
    def parse(cls, fields: Any, source: str = "") -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            # pydantic also calls a list too short if its only item is wrong.
            found = [fault for fault in error.errors() if fault["type"] != "too_short"] or error.errors()
            faults = "; ".join(map(_describe, found))
            raise UserError(f"{source or cls.__name__}: {faults}") from None

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed. A dict changes part of a nested field: `loss={"name": "sdm"}`."""
        return self.parse(merged(dict(self), changes))


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping | Settings)
        result[key] = merged(dict(base[key]), value) if nested else value
    return result


def _describe(fault: Mapping[str, Any]) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"there is no setting {place}"
    message = fault["msg"].removeprefix("Value error, ")
    if isinstance(fault["input"], str | int | float):
        message += f", not {fault['input']!r}"
    return f"{place}: {message}" if place else message
