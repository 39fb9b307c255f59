"""One small reader for each of an Extract's keywords. A new one also needs a field in `settings.py`."""

from yb_extract.params import common
from yb_extract.params.cursor import Cursor
from yb_extract.params.draft import Draft, Readers
from yb_extract.params.lexer import Mistake

READERS = Readers(common.READERS)

READERS.plain("EXTRACT", "group", lambda cursor: cursor.value("the group's name").upper())
READERS.plain("HEARTBEATINTERVAL", "heartbeat_seconds", Cursor.seconds)
READERS.plain("SOURCETIMEOUT", "timeout_seconds", Cursor.seconds)
READERS.plain("REFRESHINTERVAL", "refresh_seconds", Cursor.seconds)
READERS.plain("PLUGIN", "plugin", lambda cursor: cursor.option("YBOUTPUT", "PGOUTPUT").lower())
READERS.plain("LSNTYPE", "lsn_type", lambda cursor: cursor.option("SEQUENCE", "HYBRID_TIME"))
READERS.plain("INITIALLOAD", "initial_load", lambda _: True)
READERS.plain("INITIALLOADOPTIONS", "initial_load", lambda cursor: bool(cursor.option("USESNAPSHOT")))
READERS.plain("AUTORECOVER", "autorecover", lambda _: True)
READERS.plain("NOAUTORELOAD", "autoreload_megabytes", lambda _: None)


@READERS.keyword("SOURCEDB")
def _sourcedb(cursor: Cursor, draft: Draft) -> None:
    draft.set(cursor, "sourcedb", cursor.value("a libpq URL or a service name", with_commas=True))
    common.read_login(cursor, draft)


@READERS.keyword("EXTTRAIL")
def _exttrail(cursor: Cursor, draft: Draft) -> None:
    common.read_trail(cursor, draft)
    if not cursor.at_end():
        cursor.option("MEGABYTES")
        draft.set(cursor, "trail_megabytes", cursor.integer("a file's size"))


@READERS.keyword("TABLE")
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


@READERS.keyword("TABLEEXCLUDE")
def _tableexclude(cursor: Cursor, draft: Draft) -> None:
    draft.add("excluded_tables", cursor.table_pattern())


@READERS.keyword("PUBLICATION")
def _publication(cursor: Cursor, draft: Draft) -> None:
    draft.add("publications", cursor.identifier("a publication's name"))
    while not cursor.at_end():
        draft.add("publications", cursor.identifier("a publication's name"))


@READERS.keyword("AUTORELOAD")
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
