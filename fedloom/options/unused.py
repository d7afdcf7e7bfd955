"""Finding the options that are set and cannot change the run, from what each section declares."""

from collections.abc import Callable
from typing import Any

from fedloom.core.errors import InputError
from fedloom.core.options import Options
from fedloom.options.compatibility import as_written, settings_in_use
from fedloom.options.experiment import Experiment


def unused_options(options: Experiment, with_code: bool = False) -> dict[str, str]:
    """The dotted name of each option that differs from its default and cannot change the run, with the reason.

    With `with_code` the user's strategy is asked too, which imports it.
    """
    changed = _changed_options(options)
    in_use = settings_in_use(options)
    declared = [(prefix, each) for prefix, section in options.sections() for each in section.unused()]
    if with_code:
        declared += [("strategy.", each) for each in options.strategy.unused_by_code(changed)]
    found: dict[str, str] = {}
    for prefix, (names, reason, unless) in declared:
        if in_use.keys().isdisjoint(unless):
            full_names = [prefix + name[1:] if name.startswith(".") else name for name in names]
            found = {changed[name]: reason for name in full_names if name in changed} | found
    return dict(sorted(found.items()))


def drop_unused(
    options: Experiment, is_inherited: Callable[[str], bool], with_code: bool = False
) -> tuple[Experiment, dict[str, str]]:
    """These options with each inherited one that is unused back at its default, and the reason for each of those."""
    dropped: dict[str, str] = {}
    while True:  # An option may have been the only use of another.
        unused = unused_options(options, with_code)
        name = next(filter(is_inherited, unused), None)
        if name is None:
            return options, dropped
        dropped[name] = unused[name]
        options = _with_default(options, name)


def refuse_unused(options: Experiment, is_own: Callable[[str], bool] = lambda name: True) -> None:
    """Raise InputError if one of the run's own options cannot change it."""
    unused = unused_options(options, with_code=True)
    mistakes = [
        f"`{_shown(options, name)}` cannot change this run: {reason}. Remove it."
        for name, reason in unused.items()
        if is_own(name)
    ]
    if mistakes:
        raise InputError("\n".join(mistakes))


def _changed_options(options: Experiment) -> dict[str, str]:
    """The dotted name of each option that differs from its default, under every name that a declaration may use."""
    changed: dict[str, str] = {}
    for prefix, section in options.sections():
        for field, value in section:
            if field != "type" and value != _default(section, field):
                name = prefix + field
                traits = value.traits if isinstance(value, Options) else ()
                changed |= dict.fromkeys([name, f"{name}: {as_written(value)}", *traits], name)
    return changed


def _default(section: Options, field: str) -> Any:
    return type(section).model_fields[field].get_default(call_default_factory=True)


def _with_default(section: Any, name: str) -> Any:
    """A copy of a section, or of a mapping of sections, in which the option of this dotted name has its default."""
    field, _, rest = name.partition(".")
    if isinstance(section, dict):
        return section | {field: _with_default(section[field], rest)}
    value = _with_default(getattr(section, field), rest) if rest else _default(section, field)
    return section.model_copy(update={field: value})


def _shown(options: Experiment, name: str) -> str:
    """An option with its value, as a user would write it. A section without a type goes by its name alone."""
    prefix, dot, field = name.rpartition(".")
    value = as_written(getattr(dict(options.sections())[prefix + dot], field))
    return name if isinstance(value, Options) else f"{name}: {value}"
