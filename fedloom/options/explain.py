"""Pydantic's errors as one message that names each option and its mend."""

import re
from collections.abc import Iterator
from typing import get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fedloom.core.errors import suggestion
from fedloom.core.options import tag_of
from fedloom.options.schema import Section, choice_of, is_labelled, member_for, members

# Methods that are no `type` of their own, or that papers know by another name, and what to write for each.
_WRITTEN_AS = {
    "FedProx": "train: {proximal_mu: 0.01}",
    "FedSGD": "train: {epochs: 1, batch_size: full}",
    "FedAvgM": "server: {optimizer: momentum}",
    "FedOpt": "server: {optimizer: fedadam}",
    "qFFL": "strategy: qFedAvg",
    "FedMedian": "aggregation: median",
    "FedTrimmedAvg": "aggregation: trimmed_mean",
    "RFA": "aggregation: geometric_median",
    "ALIE": "attack: a_little_is_enough",
    "IPM": "attack: inner_product",
    "SecAgg": "aggregation: secure",
    "DP-FedAvg": "privacy: {type: central, noise_multiplier: 1.0}",
    "DP-SGD": "privacy: {type: example, noise_multiplier: 1.0}",
}


def explain(error: ValidationError, root: Section) -> str:
    """A message with one line for each option of `root` that is wrong."""
    # A plain union fails once for each member; those are one mistake.
    by_option: dict[str, list[ErrorDetails]] = {}
    sections: dict[str, Section] = {}
    for problem in error.errors():
        name, section = _locate(problem["loc"], root)
        sections[name] = section
        by_option.setdefault(name, []).append(problem)
    return "\n".join(_sentence(name, sections[name], problems, root) for name, problems in by_option.items())


def _locate(location: tuple[int | str, ...], section: Section) -> tuple[str, Section]:
    """The dotted name without pydantic's own steps, and the section that its last key is in."""
    name = ""
    steps = list(location)
    owner = section
    while steps:
        step = steps.pop(0)
        name = f"{name}.{step}"
        owner = section
        field = section.model_fields.get(str(step))
        if not field:
            break
        if steps and isinstance(steps[0], int):
            name += f"[{steps.pop(0)}]"
        elif steps and is_labelled(field):
            name += f".{steps.pop(0)}"
        tag = steps.pop(0) if steps and choice_of(field) else None
        inner = member_for(field, tag)
        if not inner:
            break
        section = inner
    return name.removeprefix(".").removesuffix(".[key]"), owner


def _sentence(name: str, section: Section, problems: list[ErrorDetails], root: Section) -> str:
    problem = problems[0]
    key = name.rpartition(".")[2].partition("[")[0]
    match problem["type"]:
        case "extra_forbidden":
            owner = f" of {tag_of(section)}" if "type" in section.model_fields else ""
            return f"{name} is not an option{owner}. {suggestion(key, section.model_fields)}"
        case "union_tag_invalid":
            tag = str(problem["ctx"]["tag"])
            return f"{name}.type: there is no '{tag}'. {_what_to_write(tag, _tags(section, key), root)}"
        case "union_tag_not_found":
            return f"{name} needs a type: one of {', '.join(_tags(section, key))}."
        case "missing":
            return f"{name} is missing. {section.model_fields[key].description or ''}".strip()
        case "value_error":
            reason = str(problem["ctx"]["error"]).rstrip(".")
            return f"{name}: {reason}." if name else f"{reason}."
        case "model_type" | "model_attributes_type":
            return f"{name} should be a section of `option: value` lines, not {problem['input']!r}."
    demands = dict.fromkeys(each["msg"].partition(" should ")[2] or each["msg"] for each in problems)
    return f"{name} should {' or '.join(demands)}, not {problem['input']!r}."


def _what_to_write(tag: str, offered: list[str], root: Section) -> str:
    """The mend of a wrong `type`: its spelling here, its place elsewhere in the options, or else the nearest here."""
    spelt = [each for each in offered if _letters(each) == _letters(tag)]
    if spelt:
        return f"Did you mean '{spelt[0]}'?"
    known = [*_WRITTEN_AS.items(), *_choices(root)]
    settings = dict.fromkeys(f"`{setting}`" for name, setting in known if _letters(name) == _letters(tag))
    # A word that many options take, such as `none`, names no method.
    if 1 <= len(settings) <= 2:
        return f"For that, write {' or '.join(settings)} instead."
    return suggestion(tag, offered)


def _choices(section: Section, form: str = "%s") -> Iterator[tuple[str, str]]:
    """Each `type` in a section, with the YAML that chooses it. `form` is the YAML around the section's own lines."""
    for key, field in section.model_fields.items():
        if is_labelled(field) or get_origin(field.annotation) is list:
            continue
        choice = choice_of(field)
        inner: dict[str, str] = {}
        # An option that several members have, such as a strategy's selection, is shown under the default one.
        for member in sorted(members(field), key=lambda member: bool(choice and tag_of(member) == choice.default)):
            chosen = f"type: {tag_of(member)}, " if choice and tag_of(member) != choice.default else ""
            inner |= dict(_choices(member, form % f"{key}: {{{chosen}%s}}"))
        if choice:
            yield from ((tag, form % f"{key}: {tag}") for tag in _tags(section, key))
        yield from inner.items()


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _tags(section: Section, key: str) -> list[str]:
    return [tag_of(member) for member in members(section.model_fields[key])]
