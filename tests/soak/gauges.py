"""A process's memory and open files over time."""

import os
from pathlib import Path
from statistics import median

# An allocator keeps a little of what a load needed, and connections come and go.
_MOST_GROWTH = {"MB": 8, "open files": 2}


class Gauges:
    def __init__(self):
        self._samples = {unit: [] for unit in _MOST_GROWTH}

    def sample(self, pid):
        process = Path(f"/proc/{pid}")
        pages = int((process / "statm").read_text().split()[1])
        self._samples["MB"].append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)
        self._samples["open files"].append(len(list((process / "fd").iterdir())))

    def _levels(self):
        """The second quarter against the last. The first is for warming up."""
        for unit, samples in self._samples.items():
            quarter = max(1, len(samples) // 4)
            yield unit, median(samples[quarter : 2 * quarter] or samples), median(samples[-quarter:])

    @property
    def are_flat(self):
        return all(late - early <= _MOST_GROWTH[unit] for unit, early, late in self._levels())

    def __str__(self):
        return ", ".join(f"{early:.0f} to {late:.0f} {unit}" for unit, early, late in self._levels())
