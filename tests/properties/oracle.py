"""Judges the guarantees from the two databases and the files alone. It uses nothing of the product."""

import re
from collections import Counter
from contextlib import suppress

import psycopg
import zstandard

from tests.properties.catalog import SECRET, is_excluded, quote, tables
from tests.properties.dumps import dump_difference, type_names, unrecorded_types
from tests.properties.own_objects import KINDS

GUARANTEES = ("equal", "twin", "kept", "withheld")
_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd")
_EVERY_TABLE = """
SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind = 'r' AND nspname !~ '^(pg_|information_schema)'
"""


class Failure(Exception):
    """The product broke a guarantee, crashed, hung, or stopped for no good reason."""

    def __init__(self, kind, message):
        super().__init__(f"{kind}: {message}")
        self.kind = kind


class Oracle:
    """Every row has a `tag` that never changes. That of a row which is the target's own starts with `own`.

    A *place* is a table's schema and name at the source.
    """

    def __init__(self, source, target, schema, home, guarantees=GUARANTEES):
        """`schema` is that of the MAP's target: a name, or `*`."""
        self._source, self._target, self._schema, self._home = source, target, schema, home
        self._guarantees = guarantees
        self._own_rows = {}
        """By tag, the OIDs at the source and on the target of the table that it was put into."""
        self._own_values = {}
        """By the same two OIDs, the rows whose column `mine` the target has filled."""
        self._own_objects = {}
        """By name and kind, the same two OIDs."""
        self._premade_types = {}
        """By their OIDs at the source, the names under which the DBA has made types on the target."""
        self._unrecorded_types = set()
        """The OIDs of the types that only excluded tables use, or used until they were dropped."""

    def _fail(self, guarantee, message):
        if guarantee in self._guarantees:
            raise Failure(guarantee, message)

    def says(self, group, words):
        return words in (self._home / "params" / f"{group}.prm").read_text()

    def copy(self, place):
        """Return the quoted name of a table's copy."""
        return quote(self._schema.replace("*", place[0]), place[1])

    def copy_oid(self, place):
        return self._target.execute("SELECT to_regclass(%s)::oid", [self.copy(place)]).fetchone()[0]

    def _oids(self, place):
        return tables(self._source)[place].oid, self.copy_oid(place)

    def difference(self, *, counts_own_rows=False):
        """How the first table or parent that the files ask for answers differently on the target."""
        for place, table in tables(self._source).items():
            if is_excluded(table.name):
                continue
            select = "SELECT " + ", ".join(f"{quote(name)}::text" for name in table.wanted_columns)
            where = "" if counts_own_rows else "WHERE tag IS NULL OR tag !~ '^own'"
            expected = Counter(self._source.execute(f"{select} FROM {table}"))
            try:
                found = Counter(self._target.execute(f"{select} FROM {self.copy(place)} {where}"))
            except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn) as error:
                return f"{table}: {error.diag.message_primary}"
            if found != expected:
                missing, extra = list(expected - found), list(found - expected)
                return (
                    f"{table} {table.wanted_columns} lacks {len(missing)} rows, {missing[:2]!s:.400}, "
                    f"and has {len(extra)} others, {extra[:2]!s:.400}"
                )
        return None

    def check_equal(self, verdict, **options):
        if difference := self.difference(**options):
            self._fail("equal", f"{verdict} is green, but {difference}")

    def check_twin(self):
        """Without leave to drop, the target may have more than the source."""
        may_drop = self.says("REP1", "DROPTABLE") and self.says("REP1", "DROPCOLUMN")
        if difference := dump_difference(
            self._source,
            self._target,
            keeps_schemas=self._schema == "*",
            may_have_more=not may_drop,
            former_names={name for oid, name in self._premade_types.items() if oid in self._unrecorded_types},
        ):
            self._fail("twin", f"--until-caught-up is green, but pg_dump differs:\n{difference}")

    def note_premade_types(self):
        theirs = type_names(self._target).values()
        self._premade_types |= {oid: name for oid, name in type_names(self._source).items() if name in theirs}

    def note_unrecorded_types(self):
        dropped = self._unrecorded_types - type_names(self._source).keys()
        self._unrecorded_types = dropped | unrecorded_types(self._source)

    def expect_own_row(self, place, tag):
        self._own_rows[tag] = self._oids(place)

    def expect_own_values(self, place):
        """Call it while the table is equal, once `mine` repeats the tag in each of the target's rows."""
        self._own_values[self._oids(place)] = self._identities(tables(self._source)[place])

    def expect_own_object(self, place, kind, name):
        self._own_objects[name, kind] = self._oids(place)

    def _identities(self, table):
        """A load can know a row only by its key, or without one by all its values."""
        values = ", ".join(f"{quote(name)}::text" for name in table.key or table.wanted_columns)
        return set(self._source.execute(f"SELECT tag, {values} FROM ONLY {table}"))

    def follow_source(self):
        """Stops expecting the values whose rows the source's last change removed."""
        now = {table.oid: table for table in tables(self._source).values()} if self._own_values else {}
        for (oid, _), rows in self._own_values.items():
            rows &= self._identities(now[oid]) if oid in now else set()

    def _may_be_dropped(self, oid):
        is_there = self._source.execute("SELECT FROM pg_class WHERE oid = %s", [oid]).rowcount
        return not is_there and self.says("REP1", "DROPTABLE")

    def views_of_dropped_tables(self):
        """Return the DBA's views that stand in the way of ALLOW DROPTABLE, and stop expecting them."""
        views = [
            at for at, (oid, _) in self._own_objects.items() if at[1] == "view" and self._may_be_dropped(oid)
        ]
        self._own_objects = {at: oids for at, oids in self._own_objects.items() if at not in views}
        return [name for name, _ in views]

    def release_own_rows(self, oids):
        """The DBA has moved them out of these tables of the target, or allowed a load to replace them."""
        self._own_rows = {tag: at for tag, at in self._own_rows.items() if at[1] not in oids}

    def check_kept(self):
        for tag, (oid, copy) in self._own_rows.items() if not self.says("REP1", "REPLACEROWS") else ():
            if not self._may_be_dropped(oid) and not self._query(copy, "SELECT FROM {} WHERE tag = %s", tag):
                self._fail("kept", f"the target's own row {tag} is gone")
        for (_, copy), rows in self._own_values.items():
            tags = sorted({row[0] for row in rows})
            query = "SELECT tag FROM ONLY {} WHERE tag = ANY(%s) AND mine = tag"
            if tags and (lost := set(tags) - {tag for (tag,) in self._query(copy, query, tags)}):
                self._fail("kept", f"the target's own column lost its values for {sorted(lost)}")
        for (name, kind), (oid, _) in self._own_objects.items():
            is_there = self._target.execute(f"SELECT FROM {KINDS[kind][1]} = %s", [name]).rowcount
            if not is_there and (kind == "view" or not self._may_be_dropped(oid)):
                self._fail("kept", f"the target's own {kind} {name} is gone")

    def _query(self, oid, query, parameter):
        """Query a table of the target, whatever its name is by now."""
        found = self._target.execute("SELECT oid::regclass::text FROM pg_class WHERE oid = %s", [oid])
        with suppress(psycopg.errors.UndefinedColumn):
            return [row for (name,) in found for row in self._target.execute(query.format(name), [parameter])]
        return []

    def check_withheld(self):
        pattern = f"{SECRET}|{SECRET.encode().hex()}"
        for path in sorted(self._home.rglob("*")):
            if path.is_file() and any(re.search(pattern.encode(), data) for data in _contents(path)):
                self._fail("withheld", f"an excluded value is in {path.relative_to(self._home)}")
        places = {quote(*name): "t" for name in self._target.execute(_EVERY_TABLE)}
        places |= {"pg_attribute": "attmissingval", "pg_attrdef": "pg_get_expr(adbin, adrelid)"}
        places |= {"pg_constraint": "pg_get_constraintdef(oid)", "pg_index": "pg_get_expr(indpred, indrelid)"}
        places |= {"pg_views": "CASE WHEN schemaname ~ '^(public|copy|s)' THEN definition END"}
        places |= {"pg_proc": "prosrc", "pg_description": "description"}
        for place, value in places.items():
            query = f"SELECT FROM {place} t WHERE {value}::text ~ '{pattern}'"
            if self._target.execute(query).rowcount:
                self._fail("withheld", f"an excluded value is in the target's {place}")


def _contents(path):
    """The file's bytes, and those of each compressed block in it. A torn block gives what it can."""
    data = path.read_bytes()
    yield data
    for frame in _ZSTD_FRAME.finditer(data):
        with suppress(zstandard.ZstdError):
            yield zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :])
