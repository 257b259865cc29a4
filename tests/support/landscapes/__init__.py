import csv
import math
from pathlib import Path

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("*.csv"))


class Landscape:
    def __init__(self, name):
        with Path(__file__).with_name(f"{name}.csv").open() as file:
            (*names, _), *lines = csv.reader(file)
        self.times = {tuple(map(int, values)): float(time or math.inf) for *values, time in lines}
        self.params = {name: sorted({one[axis] for one in self.times}) for axis, name in enumerate(names)}
        self.best = min(self.times.values())

    def allows(self, **config):
        return tuple(config.values()) in self.times

    def time(self, **config):
        return self.times[tuple(config.values())]
