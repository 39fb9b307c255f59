"""Compares what `pg_dump --schema-only` prints for two databases."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

from tests.properties.catalog import EXCLUDED

_HEADER = re.compile(r"^--\n-- Name: (.*); Type: (.*); Schema: (.*); Owner: .*\n--\n", re.MULTILINE)
_PSQL_COMMAND = re.compile(r"^\\.*", re.MULTILINE)
"""The one after the last object has a random key, which may contain an excluded name."""
_NOT_COMPARED = re.compile(rf"{EXCLUDED}|\bown\d|\bmine\b")
"""What the Extract leaves out, and what the target's DBA has added."""
_SCHEMA = re.compile(r'\b(public|copy|s\d+(_x+)?)\.|"s ""É"" \d+"\.')
_OF_THE_EXCLUDED = f"""
SELECT typname FROM pg_type t JOIN pg_attribute ON atttypid IN (t.oid, typarray)
JOIN pg_class c ON c.oid = attrelid WHERE relname ~ '^({EXCLUDED})' AND typtype IN ('c', 'd', 'e')
UNION SELECT proname || '()' FROM pg_proc p JOIN pg_trigger ON tgfoid = p.oid
JOIN pg_class c ON c.oid = tgrelid WHERE relname ~ '^({EXCLUDED})'
"""
"""The types and trigger functions of excluded tables. The target has one only if another table needs it."""
_NEVER_RECORDED = f"""
SELECT t.oid FROM pg_type t JOIN pg_attribute ON atttypid IN (t.oid, typarray)
JOIN pg_class c ON c.oid = attrelid WHERE relkind IN ('r', 'p')
GROUP BY t.oid HAVING bool_and(relname ~ '^({EXCLUDED})')
"""
"""The types that only excluded tables use. The trail leaves them out, and so does not show their renames."""
_OF_EXCLUDED_INDEXES = f"""
SELECT part.relname FROM pg_class part, pg_partition_ancestors(part.oid)
JOIN pg_class whole ON whole.oid = relid
WHERE part.relkind IN ('i', 'I') AND whole.relname ~ '^({EXCLUDED})'
"""
"""The parts of an excluded index, at any depth. The server names them after their partitions."""
_OF_SAVED_ROWS = """
SELECT typname FROM pg_type t JOIN pg_attribute ON atttypid IN (t.oid, typarray)
JOIN pg_class c ON c.oid = attrelid WHERE relname ~ '^rep1_removed_' AND typname ~ '_old_[0-9]+$'
"""
"""The types that the source has replaced, and that stay until the rows which a merge has saved expire."""


def _facts(connection, keeps_schemas, optional):
    """Return each line of a dump with its object's name, so that the order of columns does not count."""
    [folder] = connection.execute("SELECT setting FROM pg_config WHERE name = 'BINDIR'").fetchone()
    command = [Path(folder) / "pg_dump", "-s", "-O", "-N", "yb_extract", "--no-publications"]
    info = connection.info
    command += ["-E", "UTF8", "-h", info.host, "-p", str(info.port), "-U", info.user, info.dbname]
    dump = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | {"PGTZ": "UTC"})
    _, *pieces = _HEADER.split(_PSQL_COMMAND.sub("", dump.stdout.decode()))
    facts, left_out = Counter(), set()
    for name, kind, schema, text in zip(*[iter(pieces)] * 4, strict=True):
        if not keeps_schemas:
            schema, text = "", _SCHEMA.sub("", text)
        is_user = any(f"FROM {view}" in _SCHEMA.sub("", text) for view in left_out)
        is_optional = any(f"{name} ".startswith(f"{whole} ") for whole in optional)  # also a domain's check
        if is_user or is_optional or _NOT_COMPARED.search(name if kind == "TABLE" else name + text):
            left_out.add(name)
        elif keeps_schemas or kind != "SCHEMA":
            lines = (line.strip().rstrip(",") for line in text.splitlines())
            # How the source's rows are streamed is nothing that a target needs.
            lines = (line for line in lines if line and not re.match(r"--|SET |.* REPLICA IDENTITY ", line))
            facts.update(
                f"{kind} {schema}.{name}: {line}" for line in lines if not _NOT_COMPARED.search(line)
            )
    return facts


def type_names(connection):
    """Return the names of the user's enums, domains and composite types, by their OIDs."""
    query = "SELECT oid, typname FROM pg_type WHERE typtype IN ('c', 'd', 'e') AND oid >= 16384"
    return dict(connection.execute(query).fetchall())


def unrecorded_types(source):
    return {oid for (oid,) in source.execute(_NEVER_RECORDED)}


def dump_difference(source, target, *, keeps_schemas, may_have_more, former_names):
    """Say how the target's dump differs from the source's, or return None.

    `former_names` are those of premade types, which the source gave up while the trail could not show it.
    """
    optional = {name for (name,) in (*source.execute(_OF_THE_EXCLUDED), *target.execute(_OF_SAVED_ROWS))}
    optional |= {name for (name,) in source.execute(_OF_EXCLUDED_INDEXES)}
    optional |= former_names.difference(type_names(source).values())
    expected, found = (_facts(end, keeps_schemas, optional) for end in (source, target))
    lines = [f"- {fact}" for fact in expected - found]
    lines += [f"+ {fact}" for fact in found - expected if not may_have_more]
    return "\n".join(lines[:20]) or None
