"""Write a device trace of phones, from the measurements of FLASH (Yang et al., WWW 2021; BSD-2-Clause).

    python flash_trace.py FLASH/models/speed_distri.json

Each phone is of one of FLASH's three tiers and on one of its measured networks, and draws its own figures from theirs.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

# From the slowest tier to the fastest: milliseconds for a batch of FLASH's FEMNIST CNN, and how common each is.
BATCH_MS = np.array([1642.0, 588.0, 179.0])
BATCH_MS_DEVIATION = np.array([99.5, 23.9, 2.3])
PHONES = np.array([18820, 16428, 159])
BATCH_SIZE = 10
# FLASH writes kb/s, and divides a size in kibibytes by it.
MBPS_PER_UNIT = 8 * 1024 / 1e6
# A normal draw can be near zero, and that phone would hold up every round.
SLOWEST_SHARE_OF_MEAN = 0.1


def population(networks: pd.DataFrame, devices: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    tier = random.choice(len(PHONES), devices, p=PHONES / PHONES.sum())
    network = networks.iloc[random.integers(len(networks), size=devices)]

    def around(mean: Any, deviation: Any) -> Any:
        return np.maximum(random.normal(mean, deviation), SLOWEST_SHARE_OF_MEAN * np.asarray(mean))

    columns = {"ms_per_example": around(BATCH_MS[tier], BATCH_MS_DEVIATION[tier]) / BATCH_SIZE}
    for way in ("down", "up"):
        columns[f"{way}_mbps"] = around(network[f"{way}_u"], network[f"{way}_sigma"]) * MBPS_PER_UNIT
    return pd.DataFrame(columns).rename_axis("device")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", type=Path, help="FLASH's speed_distri.json")
    parser.add_argument("--devices", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("flash-devices.csv"))
    given = parser.parse_args()
    if not given.networks.is_file():
        parser.error(f"there is no file {given.networks}")
    networks = pd.DataFrame(json.loads(given.networks.read_bytes()).values())
    population(networks, given.devices, given.seed).to_csv(given.out, float_format="%.2f")
    print(f"Wrote {given.devices} devices to {given.out}.")
