"""Real Debezium: its embedded engine and PostgreSQL connector, from Maven Central."""

import json
import subprocess
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.jars import class_path

VERSION = "3.6.1.Final"
_MODULES = ("api", "embedded", "connector-postgres")
_PROGRAM = Path(__file__).with_name("DebeziumToFile.java")
_JAVA = ("java", "-Xms1g", "-Xmx1g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
_PROPERTIES = {
    "name": "peer",
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
    "plugin.name": "pgoutput",
    "publication.autocreate.mode": "disabled",
    "snapshot.mode": "no_data",
    "skipped.operations": "none",
    # The settings under which it rounds nothing.
    "decimal.handling.mode": "string",
    "interval.handling.mode": "string",
    # Tuning.
    "max.batch.size": "8192",
    "max.queue.size": "32768",
    "poll.interval.ms": "10",
    "extended.headers.enabled": "false",
}


class Progress(NamedTuple):
    messages: int
    seconds: float
    cpu_seconds: float


class Debezium:
    """It gets a slot at once, and reads it when asked to."""

    def __init__(self, stand, extract, slot, *, with_schemas=False):
        self._stand, self._slot = stand, slot
        self.output = stand.folder / f"{slot}.json"
        url = urlsplit(stand.source.url)
        self._properties = _PROPERTIES | {
            "database.hostname": url.hostname,
            "database.port": url.port,
            "database.user": url.username,
            "database.dbname": url.path[1:],
            "slot.name": slot,
            "publication.name": f"ybx_{extract.name.lower()}_tables",
            "topic.prefix": extract.name.lower(),
            "converter.schemas.enable": str(with_schemas).lower(),
        }
        stand.source.sql(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")

    def read(self, messages):
        """Write that many messages to `output`, and return the progress after each batch."""
        jars = class_path(*(f"io.debezium:debezium-{module}:{VERSION}" for module in _MODULES))
        properties = self._stand.folder / "debezium.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in self._properties.items()))
        command = [*_JAVA, "-cp", jars, _PROGRAM, properties, self.output, str(messages)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr[-5000:]
        lines = (map(int, line.split()) for line in done.stdout.splitlines())
        return [Progress(count, nanos / 1e9, cpu_nanos / 1e9) for count, nanos, cpu_nanos in lines]

    def messages(self):
        with self.output.open(encoding="utf-8") as lines:
            for line in lines:
                yield tuple(json.loads(part, parse_float=Decimal) for part in line.split("\t"))

    def remove(self):
        self.output.unlink()
        self._stand.source.sql(f"SELECT pg_drop_replication_slot('{self._slot}')")
