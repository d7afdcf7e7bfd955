"""Finding one's way in the option models by a dotted name."""

from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedloom.core.options import Choice, tag_of

Section = type[BaseModel]


def members(field: FieldInfo) -> list[Section]:
    """The sections that a field may hold, alone, in a list or under labels."""
    return [part for part in _parts(field.annotation) if isinstance(part, type) and issubclass(part, BaseModel)]


def is_labelled(field: FieldInfo) -> bool:
    """Whether a field holds sections under names of the user's choice."""
    return get_origin(field.annotation) is dict and bool(members(field))


def choice_of(field: FieldInfo) -> Choice | None:
    return next((part for part in [*field.metadata, *_parts(field.annotation)] if isinstance(part, Choice)), None)


def member_for(field: FieldInfo, tag: Any) -> Section | None:
    """The section that a field holds when its `type` is `tag`, or is left out."""
    choice = choice_of(field)
    if not choice:
        return next(iter(members(field)), None)
    return next((member for member in members(field) if tag_of(member) == (tag or choice.default)), None)


def _parts(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return [*annotation.__metadata__, *_parts(annotation.__origin__)]
    return [part for inner in get_args(annotation) for part in _parts(inner)] or [annotation]
