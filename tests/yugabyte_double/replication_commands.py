"""The replication grammar. All but START_REPLICATION become SQL for the client's own backend."""

import re
from typing import NamedTuple

from .wire import ServerError

_NAME = r'("(?:[^"]|"")+"|[\w$]+)'
_CREATE = re.compile(
    rf"CREATE_REPLICATION_SLOT\s+{_NAME}(\s+TEMPORARY)?\s+(?:PHYSICAL\b|LOGICAL\s+{_NAME})(.*)", re.S
)
_DROP = re.compile(rf"DROP_REPLICATION_SLOT\s+{_NAME}(\s+WAIT)?")
_START = re.compile(
    rf"START_REPLICATION\s+SLOT\s+{_NAME}\s+LOGICAL\s+([0-9A-Fa-f]+)/([0-9A-Fa-f]+)\s*(?:\((.*)\))?", re.S
)
_OPTION = re.compile(rf"{_NAME}(?:\s+'((?:[^']|'')*)')?")
_COMMAND = re.compile(
    r"\s*(IDENTIFY_SYSTEM|START_REPLICATION|(CREATE|DROP|READ)_REPLICATION_SLOT|BASE_BACKUP|TIMELINE_HISTORY)"
)
_SNAPSHOT_WORDS = {"EXPORT_SNAPSHOT": "export", "NOEXPORT_SNAPSHOT": "nothing", "USE_SNAPSHOT": "use"}
# From the node's own PostgreSQL WAL, which no change ever reaches.
_IDENTIFY_SYSTEM = """SELECT '70000000000000000{node:02}'::text AS systemid, 1 AS timeline,
    '0/1000108'::text AS xlogpos, current_database()::text AS dbname"""


class StartRequest(NamedTuple):
    slot_name: str
    start_lsn: int
    options: dict

    def publication_names(self, plugin, switches):
        if plugin not in ("yboutput", "pgoutput"):
            raise ServerError("0A000", f"the double does not stream with {plugin}")
        known = {"proto_version", "publication_names"}
        if not switches.is_postgres_11:
            known |= {"binary", "messages", "streaming", "two_phase"}
        if "hash_range" in self.options:
            raise ServerError("22023", "hash_range option is unavailable")
        if unknown := self.options.keys() - known:
            raise ServerError("XX000", f"unrecognized pgoutput option: {min(unknown)}")
        if self.options.get("proto_version") != "1" or self.options.get("binary") in ("true", "on"):
            raise ServerError("0A000", "the double streams only proto_version 1, as text")
        names = [_identifier(name) for name in re.findall(_NAME, self.options.get("publication_names", ""))]
        if not names:
            raise ServerError("22023", "publication_names parameter missing")
        return names


def is_replication_command(text):
    return _COMMAND.match(text) is not None


def interpret(text, switches, node_index):
    """A StartRequest, or the SQL that stands for the command."""
    text = text.strip().removesuffix(";").strip()
    if text == "IDENTIFY_SYSTEM":
        return _IDENTIFY_SYSTEM.format(node=node_index)
    if match := _START.fullmatch(text):
        lsn = int(match[2], 16) << 32 | int(match[3], 16)
        return StartRequest(_identifier(match[1]), lsn, _options(match[4] or ""))
    if match := _CREATE.fullmatch(text):
        return _create_slot(*match.groups(), switches)
    if match := _DROP.fullmatch(text):
        if match[2]:
            raise ServerError("0A000", "waiting for a replication slot is not yet supported")
        name = _literal(_identifier(match[1]))
        return f"DO $drop$ BEGIN PERFORM pg_yb.pg_drop_replication_slot({name}); END $drop$"
    raise ServerError("42601", "syntax error")


def _create_slot(name, temporary, plugin, tail, switches):
    if not plugin:
        raise ServerError("0A000", "YSQL only supports logical replication slots")
    if temporary:
        raise ServerError("0A000", "temporary replication slot is not yet supported")
    options = _slot_options(tail.strip(), switches)
    if "two_phase" in options:
        raise ServerError("0A000", "two_phase is not supported")
    exports = switches.snapshot_name == "name"
    if options.get("snapshot") == "export" and not exports:
        raise ServerError("0A000", "Exporting snapshot is not yet supported")
    snapshot = options.get("snapshot", "export" if exports else "use")
    arguments = (_identifier(name), _identifier(plugin), options.get("lsn_type", "SEQUENCE"), snapshot)
    return f"SELECT * FROM pg_yb.create_slot({', '.join(map(_literal, arguments))})"


def _slot_options(tail, switches):
    if tail.startswith("(") and not switches.is_postgres_11:
        return _options(tail)
    options = {}
    for word in tail.split():
        if word in _SNAPSHOT_WORDS:
            options["snapshot"] = _SNAPSHOT_WORDS[word]
        elif word in ("SEQUENCE", "HYBRID_TIME"):
            options["lsn_type"] = word
        elif word == "TWO_PHASE" and not switches.is_postgres_11:
            options["two_phase"] = ""
        else:
            raise ServerError("42601", "syntax error")
    return options


def _options(text):
    return {_identifier(name): value.replace("''", "'") for name, value in _OPTION.findall(text)}


def _identifier(word):
    return word[1:-1].replace('""', '"') if word.startswith('"') else word.lower()


def _literal(text):
    return "'" + text.replace("'", "''") + "'"
