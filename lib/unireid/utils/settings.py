"""The base of every typed description: frozen, validated, unknown keys refused."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from unireid.utils.errors import UserError, require

# Limits, with every YAML alias written out.
SETTINGS_DEPTH = 16
SETTINGS_VALUES = 10_000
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

    def model_post_init(self, _: Any) -> None:
        self.check()

    def check(self) -> None:
        """For a subclass to `require` what several fields must have in common."""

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


def merged(base: Mapping, changes: Mapping) -> dict:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping | Settings)
        result[key] = merged(dict(base[key]), value) if nested else value
    return result


def _describe(fault: Mapping) -> str:
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"there is no setting {place}"
    message = fault["msg"].removeprefix("Value error, ")
    if isinstance(fault["input"], str | int | float):
        message += f", not {fault['input']!r}"
    return f"{place}: {message}" if place else message


def parse_settings(text: str | bytes, source: str) -> Any:
    """YAML as plain values. Its events are counted first, since a few aliases can stand for billions."""
    try:
        is_small = _is_small(text)
        content = is_small and yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {error}") from None
    require(
        is_small, f"{source} is past the limit of {SETTINGS_DEPTH} levels and {SETTINGS_VALUES:,} values."
    )
    return content


def _is_small(text: str | bytes) -> bool:
    values = 0
    opened = []  # each collection that we are in: its anchor, and the values before it
    sizes: dict = {}  # by anchor
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = SETTINGS_VALUES  # Inside itself, an alias never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > SETTINGS_DEPTH or values > SETTINGS_VALUES:
            return False
    return True
