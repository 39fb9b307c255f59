"""One small reader for each keyword. To add a keyword, add a reader here and a field in `settings.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from yb_extract.params.cursor import Cursor
from yb_extract.params.lexer import Mistake


@dataclass
class Draft:
    """The values read so far, and the line that gave each."""

    home: Path
    values: dict[str, object] = field(default_factory=dict)
    lists: dict[str, list[object]] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)

    def set(self, cursor: Cursor, name: str, value: object) -> None:
        self.values[name] = value
        self.lines[name] = cursor.line

    def add(self, name: str, value: object) -> None:
        self.lists.setdefault(name, []).append(value)


Reader = Callable[[Cursor, Draft], None]
READERS: dict[str, Reader] = {}
LOGIN_KEYWORDS = ("USERID", "PASSWORD")
REQUIRED = {"group": "EXTRACT", "sourcedb": "SOURCEDB", "trail": "EXTTRAIL", "tables": "TABLE"}


def keyword(name: str) -> Callable[[Reader], Reader]:
    return lambda reader: READERS.setdefault(name, reader)


def _plain(name: str, setting: str, read: Callable[[Cursor], object]) -> None:
    READERS[name] = lambda cursor, draft: draft.set(cursor, setting, read(cursor))


_plain("EXTRACT", "group", lambda cursor: cursor.value("the group's name").upper())
_plain("HEARTBEATINTERVAL", "heartbeat_seconds", Cursor.seconds)
_plain("SOURCETIMEOUT", "timeout_seconds", Cursor.seconds)
_plain("REFRESHINTERVAL", "refresh_seconds", Cursor.seconds)
_plain("PLUGIN", "plugin", lambda cursor: cursor.option("YBOUTPUT", "PGOUTPUT").lower())
_plain("LSNTYPE", "lsn_type", lambda cursor: cursor.option("SEQUENCE", "HYBRID_TIME"))
_plain("INITIALLOAD", "initial_load", lambda _: True)
_plain("INITIALLOADOPTIONS", "initial_load", lambda cursor: bool(cursor.option("USESNAPSHOT")))
_plain("AUTORECOVER", "autorecover", lambda _: True)
_plain("NOAUTORELOAD", "autoreload_megabytes", lambda _: None)


def _login(cursor: Cursor, draft: Draft, first: str = "") -> None:
    while first or not cursor.at_end():
        option, first = first or cursor.option(*LOGIN_KEYWORDS), ""
        draft.set(cursor, option.lower(), cursor.value(f"a value after {option}"))


READERS["USERID"] = lambda cursor, draft: _login(cursor, draft, "USERID")
READERS["PASSWORD"] = lambda cursor, draft: _login(cursor, draft, "PASSWORD")


@keyword("SOURCEDB")
def _sourcedb(cursor: Cursor, draft: Draft) -> None:
    draft.set(cursor, "sourcedb", cursor.value("a libpq URL or a service name", with_commas=True))
    _login(cursor, draft)


@keyword("EXTTRAIL")
def _exttrail(cursor: Cursor, draft: Draft) -> None:
    text = cursor.value("the trail's path")
    if text.endswith("/") or "\\" in text:
        raise cursor.mistake("expected a path with forward slashes that ends in a prefix, as in ./dirdat/ea")
    path = draft.home / text
    if draft.values.get("trail", path) != path:
        raise cursor.mistake("an Extract writes one trail", "give the second trail an Extract of its own")
    draft.set(cursor, "trail", path)
    if not cursor.at_end():
        cursor.option("MEGABYTES")
        draft.set(cursor, "trail_megabytes", cursor.integer("a file's size"))


@keyword("TABLE")
def _table(cursor: Cursor, draft: Draft) -> None:
    draft.add("tables", cursor.table_pattern())
    line = cursor.line
    if word := cursor.word():
        if word.upper() in READERS:
            raise Mistake(line, "this TABLE statement has no semicolon", "end it with ;")
        raise cursor.mistake(
            f"TABLE takes one name and no options, found {word[:64]!r}",
            "write one TABLE statement for each name, and end each with ;",
        )


@keyword("TABLEEXCLUDE")
def _tableexclude(cursor: Cursor, draft: Draft) -> None:
    draft.add("excluded_tables", cursor.table_pattern())


@keyword("PUBLICATION")
def _publication(cursor: Cursor, draft: Draft) -> None:
    draft.add("publications", cursor.identifier("a publication's name"))
    while not cursor.at_end():
        draft.add("publications", cursor.identifier("a publication's name"))


@keyword("AUTORELOAD")
def _autoreload(cursor: Cursor, draft: Draft) -> None:
    if cursor.at_end():
        draft.values.pop("autoreload_megabytes", None)
    else:
        cursor.option("MEGABYTES")
        draft.set(cursor, "autoreload_megabytes", cursor.integer("a table's size"))


def _numbered_options(name: str, settings: dict[str, str]) -> None:
    def read(cursor: Cursor, draft: Draft) -> None:
        while True:
            option = cursor.option(*settings)
            draft.set(cursor, settings[option], cursor.integer(f"a value after {option}"))
            if cursor.at_end():
                return

    READERS[name] = read


_numbered_options("GFLAGPORTS", {"TSERVER": "tserver_http_port", "MASTER": "master_http_port"})
_numbered_options(
    "LOADOPTIONS",
    {
        "CONNECTIONS": "load_connections",
        "ROWSPERSECOND": "load_rows_per_second",
        "CHUNKKILOBYTES": "load_chunk_kilobytes",
    },
)
