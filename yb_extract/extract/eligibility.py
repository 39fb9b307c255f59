"""Which tables can be streamed safely. No I/O."""

from dataclasses import dataclass

from yb_extract.source import sql
from yb_extract.source.catalog import CatalogTable
from yb_extract.source.dialect import Dialect


@dataclass(frozen=True)
class Obstacle:
    reason: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason}; {self.fix}"


def obstacle(table: CatalogTable, dialect: Dialect, plugin: str) -> Obstacle | None:
    alter = f"ALTER TABLE {sql.name(*table.name)}"
    identity = table.replica_identity
    if not table.is_logged:
        return Obstacle("it is unlogged, so its changes are never streamed", f"{alter} SET LOGGED")
    if table.is_published_as_root:
        return Obstacle(
            "publish_via_partition_root hides its name, and a TRUNCATE of it",
            "use a publication with publish_via_partition_root = false",
        )
    if not table.key and not dialect.streams_keyless_tables:
        return Obstacle(
            f"it has no primary key, which {dialect.product} needs", f"{alter} ADD PRIMARY KEY (...)"
        )
    if not table.key and identity != "f":
        return Obstacle(
            "it has no usable key, so once published the server would refuse its updates and deletes",
            f"{alter} ADD PRIMARY KEY (...), or {alter} REPLICA IDENTITY FULL",
        )
    if identity == "n" or (identity == "i" and not table.has_identity_index):
        return Obstacle("it has no replica identity", f"{alter} REPLICA IDENTITY DEFAULT")
    if identity == "c" and plugin == "pgoutput":
        return Obstacle(
            "its replica identity is CHANGE, which the pgoutput plugin cannot stream",
            f"remove PLUGIN pgoutput, or {alter} REPLICA IDENTITY DEFAULT before registering",
        )
    if table.unsent_attnums.intersection(table.key) or not table.columns:
        return Obstacle("the stream would not send all of its key", "key it on published, plain columns")
    return None
