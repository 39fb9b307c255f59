"""A status in words. Columns are plain blanks, because monitoring scripts split them."""

from collections.abc import Iterator
from datetime import datetime

from yb_extract.service.status import Status, TableStatus
from yb_extract.trail.layout import display_name


def clock_time(seconds: float) -> str:
    whole = round(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.{unit != 'B':d}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def table_name(table: TableStatus) -> str:
    return display_name(table.schema, table.table)


def aligned(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def overview(statuses: list[Status]) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [("Program", "Status", "Group", "Lag", "Position", "Problem")]
    for status in statuses:
        lag = "-" if status.lag_seconds is None else clock_time(status.lag_seconds)
        problem = f"{status.error['code']} {status.error['message']}" if status.error else ""
        rows.append((status.program, status.status, status.group, lag, status.position or "-", problem))
    return aligned(rows)


def detail(status: Status) -> Iterator[str]:
    is_running = status.pid is not None
    health = " (not healthy)" if is_running and not status.healthy else ""
    yield f"{status.program} {status.group}  {status.status}{health}"
    started = status.started_at and f"{datetime.fromtimestamp(status.started_at):%Y-%m-%d %H:%M:%S}"
    facts = {
        "Problem": status.error and f"{status.error['code']} {status.error['message']}",
        "Fix": status.error and status.error["fix"],
        "Process": status.pid,
        "Last started": started,
        "Source": status.source,
        "Target": status.target,
        "Node": status.node,
        "Slot": status.program == "EXTRACT"
        and (status.slot or f"none; run: yb-extract register {status.group}"),
        "Waiting for": status.waiting_for,
        "Lag": None if status.lag_seconds is None else f"{status.lag_seconds:.3f} s",
        "Durable LSN": status.durable_lsn,
        "Confirmed LSN": status.confirmed_lsn if is_running else None,
        "Trail": status.trail,
        "Position": status.position,
        "Reconnects": status.reconnects,
    }
    yield from aligned([(label, str(value)) for label, value in facts.items() if value])
    if status.tables:
        yield ""
        rows = sorted((table_name(t), t.state, str(t.layout or "-"), _table_detail(t)) for t in status.tables)
        yield from aligned([("Table", "State", "Layout", "Detail"), *rows])


def _table_detail(table: TableStatus) -> str:
    parts = [
        "" if table.percent is None else f"{table.percent:.0f}%",
        "" if table.loaded_rows is None else f"{table.loaded_rows:,} rows",
        "" if table.seconds_left is None else f"{clock_time(table.seconds_left)} left",
        table.reason,
    ]
    return ", ".join(filter(None, parts))
