"""How fast tables of numbers load, beside pandas' reader, and how time and memory grow with their size."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from running import run_peer, spread

# The spelling of a number, and the arguments that pandas needs for it.
KINDS = {
    "4 decimals": ("x.round(4)", {}),
    "17 digits": ("x", {}),
    "whole numbers": ("(x.abs() * 60).astype(int)", {}),
    "decimal commas": ("x.round(4)", {"sep": ";", "decimal": ","}),
}
WRITE = """
import numpy, pandas
x = pandas.DataFrame(numpy.random.default_rng(0).normal(size=({rows}, {columns}))).add_prefix("column ")
({spelling}).assign(kind=x.iloc[:, :3].to_numpy().argmax(1)).to_csv({path!r}, index=False, **{dialect})
print("{{}}")
"""
READ = """
import json, time, pandas
pandas.read_csv({path!r}, nrows=1, **{dialect})
began = time.monotonic()
pandas.read_csv({path!r}, **{dialect})
print(json.dumps({{"seconds": time.monotonic() - began}}))
"""


class Table:
    def __init__(self, peer: str, folder: Path, kind: str, rows: int, columns: int) -> None:
        self.peer, self.path = peer, folder / f"{kind}-{rows}-{columns}.csv"
        spelling, self.dialect = KINDS[kind]
        if not self.path.exists():
            self.run(WRITE, rows=rows, columns=columns, spelling=spelling)
        self.job = self.path.with_suffix(".yaml")
        keys = {
            "device": "cpu",
            "model": {"plugin": "mlp", "sizes": [columns, 3]},
            "data": {"train": {"csv": self.path.name, "label": "kind"}},
            "trainer": {"max_epochs": 1, "batch_size": 1},
        }
        self.job.write_text(json.dumps(keys))

    def run(self, script: str, **fields: object) -> dict[str, float]:
        return run_peer([self.peer, "-c", script.format(path=str(self.path), dialect=self.dialect, **fields)])

    def load_in_pandas(self) -> float:
        """Seconds, with Python already started and pandas imported."""
        return self.run(READ)["seconds"]

    def load(self, troupe: str) -> tuple[float, float]:
        """The seconds and the peak MiB of a whole `troupe check`."""
        began = time.monotonic()
        with subprocess.Popen([troupe, "check", self.job], stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise RuntimeError(f"troupe refused {self.job}")
        return time.monotonic() - began, usage.ru_maxrss / 1024


def compare(troupe: str, name: str, table: Table, rounds: int) -> None:
    pairs = [(table.load(troupe)[0], table.load_in_pandas()) for _ in range(rounds)]
    ours, theirs = zip(*pairs, strict=True)
    speeds = [pandas / seconds for seconds, pandas in pairs]
    print(f"{name:36}{table.path.stat().st_size / 2**20:6.0f} MiB", end="")
    print("".join(f"{spread(list(each), '.2f'):>22}" for each in (ours, theirs, speeds)))


def scale(troupe: str, name: str, small: Table, large: Table, rounds: int) -> None:
    runs = [(small.load(troupe), large.load(troupe)) for _ in range(rounds)]
    for index, unit in enumerate(["s", "MiB"]):
        few, many = ([run[size][index] for run in runs] for size in (0, 1))
        ratio = median(many) / median(few)
        print(f"{f'{name}, {unit}':46}{spread(few, '.2f'):>26}{spread(many, '.2f'):>30}{ratio:8.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("troupe", type=os.path.abspath)
    parser.add_argument("--peer", required=True, help="a Python that has pandas")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    troupe, rounds = arguments.troupe, arguments.rounds

    with tempfile.TemporaryDirectory() as folder:

        def table(rows: int, columns: int, kind: str = "4 decimals") -> Table:
            return Table(arguments.peer, Path(folder), kind, rows, columns)

        print(f"{'':46}{'troupe, s':>22}{'pandas, s':>22}{'speed':>22}")
        for kind in KINDS:
            compare(troupe, f"200,000 x 20, {kind}", table(200_000, 20, kind), rounds)
        compare(troupe, "400 x 10,000, 4 decimals", table(400, 10_000), rounds)

        print(f"\n{'':46}{'once':>26}{'ten times':>30}   ratio")
        scale(troupe, "rows, from 200,000 x 20", table(200_000, 20), table(2_000_000, 20), rounds)
        scale(troupe, "columns, from 400 x 10,000", table(400, 10_000), table(400, 100_000), rounds)


if __name__ == "__main__":
    main()
