"""Records each write to a Replicat's target tables that does not come from that Replicat, with triggers.

A cut-over uses this twice: such a write voids a table's proof, and after a cut-over with a fall-back it is a
stray write to the old source.

The triggers fire under every session_replication_role, so they also see a restore or another replication
tool. The Replicat is exempt by its application name. They are row triggers on the tables that store rows, so
they see a write through a parent too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from yb_extract.model.names import Name
from yb_extract.postgres import sql
from yb_extract.postgres.catalog.queries import FIRST_USER_OID
from yb_extract.postgres.catalog.type_parts import with_type_parts
from yb_extract.postgres.errors import ServerError
from yb_extract.postgres.replication.heartbeat_table import SCHEMA
from yb_extract.targets.postgres.catalog import WATCH_TRIGGER_PREFIX
from yb_extract.targets.postgres.connection import TargetServer
from yb_extract.targets.postgres.cutover_state import has_own_table

WRITES = f"{SCHEMA}.replicat_foreign_writes"
_TRIGGERS = {"rows": ("INSERT OR UPDATE OR DELETE", "ROW"), "truncate": ("TRUNCATE", "STATEMENT")}
# While we wait for a table's lock, its readers and writers queue behind us.
_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '5s'"
_WATCHED = f"SELECT tgrelid FROM pg_trigger WHERE starts_with(tgname::text, '{WATCH_TRIGGER_PREFIX}')"
_HAD_RULES = f"SELECT oid FROM pg_class WHERE relhasrules AND oid IN ({_WATCHED}) ORDER BY 1"


class _StoredTable(Struct, frozen=True):
    """A table that stores rows: the one that was asked for, or one of its partitions."""

    asked: int
    oid: int
    name: Name
    triggers: dict[str, str]
    """How each of our triggers is enabled, by its name."""
    definition: str


class WriteWatch:
    """Adds, reads and removes one Replicat's triggers."""

    def __init__(self, server: TargetServer, replicat: str) -> None:
        self._server, self._connection = server, server.connection
        self._replicat = sql.literal(replicat)
        self._function_name = f"watch_{replicat.lower()}"
        self._function = f"{SCHEMA}.{self._function_name}()"
        self._triggers = {
            f"{WATCH_TRIGGER_PREFIX}{replicat.lower()}_{kind}": on for kind, on in _TRIGGERS.items()
        }

    async def add(self, oids: Iterable[int]) -> dict[Name, ServerError]:
        """Watch these tables. Return those for which the server refused, as it does unless we own them."""
        await self._create_function()
        own_name, refused = self._server.address.application + " ", {}
        is_foreign = f"left(current_setting('application_name'), {len(own_name)}) <> {sql.literal(own_name)}"
        is_foreign += " OR pg_trigger_depth() > 0"  # a DBA's trigger that the Replicat has fired
        for table in await self._read_tables(oids):
            name, statements = sql.name(*table.name), []
            for trigger, (events, level) in self._triggers.items():
                if trigger not in table.triggers:
                    statements.append(
                        f"CREATE TRIGGER {trigger} AFTER {events} ON {name} FOR EACH {level}"
                        f" WHEN ({is_foreign}) EXECUTE PROCEDURE {self._function}"
                    )
                if table.triggers.get(trigger) != "A":
                    statements.append(f"ALTER TABLE {name} ENABLE ALWAYS TRIGGER {trigger}")
            try:
                if statements:  # the new row keeps an older proof from becoming valid again
                    mark = f"INSERT INTO {WRITES} VALUES (DEFAULT, {self._replicat}, {table.oid}, NULL)"
                    await self._connection.query(mark)
                    await self._connection.query("; ".join([_LOCK_TIMEOUT, *statements]))
            except ServerError as error:
                refused[table.name] = error
        return refused

    async def _create_function(self) -> None:
        if not await has_own_table(self._connection, WRITES):
            await self._connection.query(
                f"CREATE TABLE {WRITES} (id bigserial PRIMARY KEY, replicat text, table_oid bigint, op text)"
            )
        if not await self.is_installed():
            await self._connection.query(
                f"""CREATE FUNCTION {self._function} RETURNS trigger LANGUAGE plpgsql
                    SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$ BEGIN
                        INSERT INTO {WRITES}
                        VALUES (DEFAULT, {self._replicat}, TG_RELID::bigint, lower(TG_OP));
                        RETURN NULL;
                    END $$;
                    REVOKE ALL ON FUNCTION {self._function} FROM PUBLIC"""
            )

    async def is_installed(self) -> bool:
        query = f"""SELECT FROM pg_proc JOIN pg_namespace n ON n.oid = pronamespace
                    WHERE nspname = '{SCHEMA}' AND proname = '{self._function_name}'"""
        return bool(await self._connection.query(query))

    async def remove(self) -> None:
        """Drop the triggers, and what they have recorded."""
        if await self.is_installed():
            await self._connection.query(f"{_LOCK_TIMEOUT}; DROP FUNCTION {self._function} CASCADE")
        if await has_own_table(self._connection, WRITES):
            await self._connection.query(f"DELETE FROM {WRITES} WHERE replicat = {self._replicat}")

    async def read_writes(self) -> dict[Name, Counter[str]]:
        """Return how many rows others have written to each table, by operation."""
        writes: defaultdict[Name, Counter[str]] = defaultdict(Counter)
        query = f"""SELECT nspname, relname, op, count(*) FROM {WRITES}
                    JOIN pg_class c ON c.oid = table_oid::oid JOIN pg_namespace n ON n.oid = relnamespace
                    WHERE replicat = {self._replicat} AND op IS NOT NULL GROUP BY 1, 2, 3"""
        if await has_own_table(self._connection, WRITES):
            for schema, table, op, count in await self._connection.query(query):
                writes[schema or "", table or ""][op or ""] = int(count or 0)
        return writes

    async def read_fingerprints(self, oids: Iterable[int]) -> dict[int, str]:
        """Return a text for each table that is fully watched, which changes if others change its rows."""
        if not await has_own_table(self._connection, WRITES) or await self._has_firing_rules():
            return {}
        query = (
            f"SELECT table_oid, count(*), max(id) FROM {WRITES} WHERE replicat = {self._replicat} GROUP BY 1"
        )
        writes = {int(oid or 0): counts for oid, *counts in await self._connection.query(query)}
        found: defaultdict[int, str] = defaultdict(str)
        tables = await self._read_tables(oids)
        for table in tables:
            found[table.asked] += f"{table.oid} {table.definition} {writes.get(table.oid)};"
        unwatched = {table.asked for table in tables if table.triggers != dict.fromkeys(self._triggers, "A")}
        return {oid: text for oid, text in found.items() if oid not in unwatched}

    async def _has_firing_rules(self) -> bool:
        """Tell whether a rule acts for the Replicat. What it writes, in any table, looks like our own."""
        silent = "'D', 'O'" if self._server.silences_triggers else "'D'"
        rules = f"SELECT FROM pg_rewrite WHERE ev_enabled NOT IN ({silent}) AND ev_class IN ({_WATCHED})"
        return bool(await self._connection.query(rules))

    async def _read_tables(self, oids: Iterable[int]) -> list[_StoredTable]:
        """Read the tables. A definition covers what changes rows without a trigger, such as a rewrite."""
        ours = f"pg_trigger g WHERE tgrelid = c.oid AND tgname::text = ANY({sql.literals(self._triggers)})"
        columns = "pg_attribute WHERE attrelid = c.oid AND attnum > 0"
        fields = f"""{with_type_parts(f"SELECT 0, atttypid, -1 FROM {columns}")}
            SELECT DISTINCT concat(attrelid, ':', attnum, ':', atttypid) FROM parts
            JOIN pg_type ON oid = type JOIN pg_attribute ON attrelid = typrelid AND attnum > 0 ORDER BY 1"""
        return await self._connection.fetch(
            f"""WITH RECURSIVE family(asked, member) AS (
                    SELECT asked, asked FROM unnest({sql.oids(oids)}) AS asked
                    UNION ALL SELECT asked, inhrelid FROM pg_inherits JOIN family ON inhparent = member
                              JOIN pg_class p ON p.oid = inhrelid AND p.relispartition)
                SELECT asked::bigint, c.oid::bigint AS oid, json_build_array(nspname, relname) AS name,
                    (SELECT coalesce(json_object_agg(tgname, tgenabled), '{{}}') FROM {ours}) AS triggers,
                    md5(concat_ws(' ', c.relfilenode,
                        ARRAY(SELECT concat(g.oid, ':', {self._server.dialect.row_version("g")})
                              FROM {ours} ORDER BY 1),
                        ARRAY(SELECT ROW(attnum, attname, atttypid, atttypmod)::text
                              FROM {columns} ORDER BY 1),
                        CASE WHEN EXISTS (SELECT FROM {columns} AND atttypid >= {FIRST_USER_OID})
                             THEN ARRAY(SELECT concat(e.oid, ':', enumlabel) FROM pg_enum e ORDER BY 1)
                                  || ARRAY({fields}) END,
                        ARRAY({_HAD_RULES})
                    )) AS definition
                FROM family JOIN pg_class c ON c.oid = member JOIN pg_namespace n ON n.oid = relnamespace
                WHERE c.relkind <> 'p' ORDER BY asked, c.oid""",
            _StoredTable,
        )
