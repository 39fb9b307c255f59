"""Run the double by itself, until SIGINT or SIGTERM."""

import argparse
import json
import signal

from . import RELEASES, Double


def _assignment(text):
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.yugabyte_double", description=__doc__)
    parser.add_argument("--upstream", required=True, help="superuser URL of a PostgreSQL 15 database")
    parser.add_argument("--port", type=int, default=0, help="YSQL port (default: any free one)")
    parser.add_argument("--release", choices=RELEASES, default="2025.2")
    parser.add_argument("--refresh-seconds", type=float, default=5)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--tserver-http-port", type=int, default=0)
    parser.add_argument("--master-http-port", type=int, default=0)
    for option in ("--switch", "--flag"):
        parser.add_argument(option, type=_assignment, action="append", default=[], metavar="NAME=VALUE")
    options = vars(parser.parse_args())
    upstream, switches, flags = (options.pop(name) for name in ("upstream", "switch", "flag"))

    stop_signals = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    with Double(upstream, flags=dict(flags), **options, **dict(switches)) as double:
        print(double.url)
        print(f"T-Server pages on port {double.tserver_http_port}")
        print(f"Master pages on port {double.master_http_port}", flush=True)
        signal.sigwait(stop_signals)


if __name__ == "__main__":
    main()
