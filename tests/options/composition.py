"""Writes docs/composition.md by loading each pair of choices: python -m tests.options.composition"""

from collections import defaultdict
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from fedloom.algorithms.registry import AnyClient, AnyStrategy
from fedloom.core.errors import InputError
from fedloom.core.options import tag_of
from fedloom.options.experiment import Experiment
from fedloom.options.loading import load_experiment
from fedloom.options.schema import members

PAGE = Path(__file__).parents[2] / "docs" / "composition.md"

STAGES = {
    "local": {"privacy": {"type": "local", "clipping_radius": 1, "noise_scale": 0.1}},
    "central": {"privacy": {"type": "central", "noise_multiplier": 1}},
    "example": {"privacy": {"type": "example", "noise_multiplier": 1}},
    "secure": {"aggregation": "secure"},
    "robust": {"aggregation": "median"},
    "zeroing": {"update.zeroing": {"type": "fixed", "threshold": 0.1}},
    "clipping": {"update.clipping": {"type": "fixed", "radius": 0.1}},
    "adaptive": {"update.zeroing": "adaptive", "update.clipping": {"type": "adaptive", "initial": 0.1}},
    "compression": {"update.compression": "top_k"},
    "attack": {"attack": "sign_flip"},
    "omniscient": {"attack": "mimic"},
}
STRATEGIES = {tag_of(member): {"strategy": tag_of(member)} for member in get_args(get_args(AnyStrategy)[0])} | {
    "python": {"strategy": {"type": "python", "factory": "fedloom:Strategy"}},
    "Decentralized, not complete": {"strategy": {"type": "Decentralized", "topology": "ring"}},
    "FedAvg with server.shards": {"server.shards": 2},
}
CLIENTS = {tag_of(member): {"client": tag_of(member)} for member in get_args(get_args(AnyClient)[0])} | {
    "python": {"client": {"type": "python", "factory": "fedloom:Client"}}
}


def composes(first, second):
    try:
        load_experiment({}, first | second)
    except InputError as error:
        if "does not go with" not in str(error) and "cannot change this run" not in str(error):
            raise
        return False
    return True


def table(corner, rows):
    def cell(row, column):
        return "" if row.keys() & column.keys() else "yes" if composes(row, column) else "–"

    lines = [[corner, *STAGES], ["---"] * (len(STAGES) + 1)]
    lines += [[name, *(cell(row, column) for column in STAGES.values())] for name, row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def sections(section=Experiment, path=""):
    """Every class of options, with its dotted path and the setting that chooses it."""
    yield section, path, f"{path[:-1]}: {tag_of(section)}" if "type" in section.model_fields else path[:-1]
    for name, field in section.model_fields.items():
        for member in members(field):
            yield from sections(member, f"{path}{name}.")


def listed(names):
    """Options and settings as the page shows them. A trait stands for the settings that have it."""
    having = defaultdict(list)
    for section, _, setting in sections():
        for trait in section.traits if "type" in section.model_fields else ():
            having[trait].append(setting)
    settings = dict.fromkeys(each for name in names for each in having.get(name, [name]))
    return ", ".join(f"`{each.removesuffix('.type')}`" for each in settings)


def unused():
    """A row for each declaration that a section makes with its defaults. Sections that declare alike share one."""
    declaring = defaultdict(list)
    for section, path, setting in sections():
        try:
            defaults = section()
        except ValidationError:
            continue
        for names, reason, unless in defaults.unused():
            full_names = tuple(path + name[1:] if name.startswith(".") else name for name in names)
            declaring[full_names, reason, unless].append(setting)

    def under(settings, unless):
        if len(settings) > 8:
            return f"any other `{settings[0].partition(':')[0]}`"
        return listed(settings) + (f", without {listed(unless)}" if unless else "")

    return "\n".join(
        f"| {listed(names)} | {under(settings, unless)} | {reason} |"
        for (names, reason, unless), settings in declaring.items()
    )


def reasons():
    """A row for each conflict. Those that differ only in who declares them share one."""
    declaring = defaultdict(list)
    for section, path, setting in sections():
        for option, *rest in section.conflicts:
            declaring[tuple(rest)].append(setting if option == "type" else path + option)
    return "\n".join(
        f"| {listed(own)} | {listed(others)}{f', other than {listed([unless])}' if unless else ''} | {reason} |"
        for (others, reason, unless), own in declaring.items()
    )


def page():
    return f"""# What composes

A mix that cannot work is refused when the options load, with the reason.
This page is generated from the code by `make docs`.

`local`, `central` and `example` are the types of [privacy](privacy.md), and `secure` is masking. `robust` is any of the
[robust rules](robustness.md), with or without buckets. `zeroing` and `clipping` have a fixed bound; `adaptive` is
either with a moving one. `omniscient` is an [attack](robustness.md#attacks) that sees the honest updates: `mimic`,
`inner_product`, or `a_little_is_enough` with `knowledge: honest`. `attack` is any other, such as `backdoor`.

## Under each strategy

{table("Strategy", sorted(STRATEGIES.items(), key=lambda row: row[0].lower()))}

A `python` strategy must call `server.add` and `server.aggregate` for any aggregation but the mean.
For `secure` it must also take an `InRounds` schedule and leave `on_upload` as it is.

## With each client

{table("Client", sorted(CLIENTS.items(), key=lambda row: row[0].lower()))}

Every client goes with every strategy, but for those that have a client side of their own. A `python` client that sends
arrays beside its update is stopped under privacy or masking, which would not cover them.

## With each other

{table("", STAGES.items())}

## Why not

An option without a value stands for all its values but the default.

| Any of | With any of | Reason |
|---|---|---|
{reasons()}

## Options without a use

An option that differs from its default and cannot change the run is refused too. One that only `--set` has made
needless is left out, and so is one that a sweep's variant inherits and has no use for. Besides those below, a value can
leave another option without a use: `train.proximal_mu` in a task of one step, or `attack.scale` where nobody attacks.

| Any of | Under | Reason |
|---|---|---|
{unused()}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
