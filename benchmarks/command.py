"""The command line of a benchmark that is a few named measurements on a folder of data."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


def measure_each(description: str | None, *measurements: Callable[[Path], dict[str, Any]]) -> None:
    """Take those that the user names, in the order given here, and print a line of JSON for each."""
    by_name = {each.__name__: each for each in measurements}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help="default: all")
    arguments = parser.parse_args()
    unknown = set(arguments.names) - set(by_name)
    if unknown:
        parser.error(f"there is no {unknown.pop()}. Choose from: {', '.join(by_name)}")
    with tempfile.TemporaryDirectory() as home:
        os.environ["FEDLOOM_HOME"] = home
        for name, measure in by_name.items():
            if name in (arguments.names or by_name):
                print(json.dumps({name: measure(arguments.data.resolve())}), flush=True)
