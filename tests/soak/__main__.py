"""Runs a site on PostgreSQL and one on the double, side by side. After a failure their logs are kept."""

import argparse
import random
import shutil
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.soak.servers import Postgres, Yugabyte
from tests.soak.site import Site

KINDS = {"postgres": Postgres, "double": Yugabyte}

parser = argparse.ArgumentParser(prog="python -m tests.soak")
parser.add_argument("--minutes", type=float, default=20)
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--only", choices=KINDS)
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="yb-extract-soak-"))
print(f"Seed {options.seed}, for {options.minutes:g} minutes, in {folder}", flush=True)
sites = {
    name: Site(kind, folder / name, options.seed)
    for name, kind in KINDS.items()
    if options.only in (None, name)
}
with ThreadPoolExecutor() as pool:
    runs = {pool.submit(site.run, options.minutes * 60): name for name, site in sites.items()}
    for run in as_completed(runs):
        if failure := run.exception():
            print(f"FAILED: {runs[run]}, after {dict(sites[runs[run]].counts)}", flush=True)
            traceback.print_exception(failure)
        else:
            print(run.result(), flush=True)
if any(run.exception() for run in runs):
    sys.exit(1)
shutil.rmtree(folder)
