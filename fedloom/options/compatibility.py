"""Finding the mixes of options that cannot work, from the traits and conflicts that each section declares."""

from collections.abc import Collection, Iterator

from fedloom.core.options import Options


def conflicts_in(options: Options, strategy_traits: Collection[str] | None = None) -> Iterator[str]:
    """A sentence for each declared conflict that these options run into.

    `strategy_traits` are those of the strategy once it is built. Until then a user's may have any.
    """
    in_use = settings_in_use(options, strategy_traits)
    for prefix, section in options.sections():
        for option, others, reason, unless in section.conflicts:
            own = in_use.get(prefix + option)
            if own and unless not in in_use:
                for other in filter(None, map(in_use.get, others)):
                    yield f"`{other}` does not go with `{own}`: {reason}. Change one of them"


def settings_in_use(options: Options, strategy_traits: Collection[str] | None = None) -> dict[str, str]:
    """Each setting as a user would write it, under every name that a conflict may know it by."""
    in_use: dict[str, str] = {}
    for prefix, section in options.sections():
        traits = strategy_traits if prefix == "strategy." and strategy_traits is not None else section.traits
        for field, value in section:
            if section.uses(field):
                setting = f"{(prefix + field).removesuffix('.type')}: {as_written(value)}"
                names = [prefix + field, setting]
                if field == "type":
                    names += traits
                in_use |= dict.fromkeys(names, setting)
    return in_use


def as_written(value: object) -> object:
    """A value as it stands after its option's name. A section goes by its type, and a mapping by its keys."""
    if isinstance(value, dict):
        return ", ".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return getattr(value, "type", value)
