import argparse
import os
import platform

from benchmarks import capture, loads, tables
from benchmarks.harness import bench

SUITES = {"capture": capture.run, "loads": loads.run, "tables": tables.run}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", metavar="capture|loads|tables", default=list(SUITES))
parser.add_argument("--scale", type=float, default=1, help="multiplies every row count")
parser.add_argument("--repeats", type=int, default=3, help="runs behind each median")
options = parser.parse_args()

for suite in options.suites:
    if suite not in SUITES:
        parser.error(f"there is no suite {suite}")
    with bench(options.scale, options.repeats) as stand:
        version = stand.source.value("SHOW server_version")
        print(
            f"\n{suite}: PostgreSQL {version}, Python {platform.python_version()}, {os.cpu_count()} cores\n"
        )
        SUITES[suite](stand)
