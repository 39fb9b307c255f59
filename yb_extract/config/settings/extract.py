"""An Extract's settings, with their keywords."""

import re
import secrets
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, InstanceOf, SecretStr, field_validator

from yb_extract.cipher import KEY_BYTES
from yb_extract.config.connections.libpq import libpq_options
from yb_extract.config.connections.logins import read_login
from yb_extract.config.keys import KeySource, read_encrypttrail
from yb_extract.config.keywords import FileOnly, Keyword
from yb_extract.config.settings.ddl import TABLE_KINDS, DdlClause, read_ddl
from yb_extract.config.settings.group import (
    GroupSettings,
    Port,
    Timeout,
    read_archive_url,
    read_group_name,
    read_trail,
    require_prefix,
)
from yb_extract.config.settings.mask_clause import read_mask_key
from yb_extract.config.settings.table_statements import SWITCH_KEYWORDS, read_switch, read_table
from yb_extract.config.syntax.cursor import Cursor
from yb_extract.config.syntax.draft import Draft
from yb_extract.mapping.table_rules import TableRule
from yb_extract.model.names import Name, TablePattern
from yb_extract.model.structure import Kind
from yb_extract.trail.storage import ArchiveUrl, trail_path

_PUBLICATION_NAMES = re.compile(
    r"""publication_names\s*=\s*(?P<names>"[^"']+"|'[^"']+'|[^\s"';=]+)[\s;]*""", re.IGNORECASE
)


def _sourcedb(cursor: Cursor, draft: Draft) -> None:
    draft.set(cursor, "sourcedb", cursor.value("a libpq URL, or the name of a data source", with_commas=True))
    read_login(cursor, draft)


def _exttrail(cursor: Cursor, draft: Draft) -> None:
    read_trail(cursor, draft)
    while not cursor.at_end():
        if cursor.option("MEGABYTES", "FORMAT") == "MEGABYTES":
            draft.set(cursor, "trail_megabytes", cursor.integer("a file's size"))
        else:
            cursor.option("RELEASE")
            cursor.value("a release's number")
            del cursor.understood[-3:]
            draft.ignore(
                cursor, "FORMAT RELEASE", "the trail has our own format, which GoldenGate cannot read"
            )


def _archivetrail(cursor: Cursor) -> Path:
    return read_archive_url(cursor, cursor.value("a URL such as s3://bucket/prefix/ea"))


def _streamingoptions(cursor: Cursor, draft: Draft) -> None:
    example = 'STREAMINGOPTIONS (publication_names="first,second";)'
    match = _PUBLICATION_NAMES.fullmatch(cursor.parenthesised(example).strip())
    names = [name.strip() for name in match["names"].strip("\"'").split(",")] if match else [""]
    if not all(names):
        raise cursor.mistake("STREAMINGOPTIONS takes publication_names, and nothing else", f"write {example}")
    cursor.understood.append(f'(publication_names="{",".join(names)}")')
    for name in names:
        draft.add("publications", name)


def _filtertable(cursor: Cursor) -> Name:
    if not (name := cursor.table_pattern().exact):
        raise cursor.mistake("FILTERTABLE takes no wildcard", "write one FILTERTABLE for each table")
    return name


def _autoreload(cursor: Cursor, draft: Draft) -> None:
    if cursor.at_end():
        draft.values.pop("autoreload_megabytes", None)
    else:
        cursor.option("MEGABYTES")
        draft.set(cursor, "autoreload_megabytes", cursor.integer("a table's size"))


class ExtractSettings(GroupSettings):
    """What an Extract captures, from where, and into which trail."""

    database_setting = "sourcedb"

    group: Annotated[str, Keyword("EXTRACT", read_group_name)]
    sourcedb: Annotated[SecretStr, Keyword("SOURCEDB", handler=_sourcedb)]
    timeout_seconds: Annotated[Timeout, Keyword("SOURCETIMEOUT", Cursor.seconds)] = 60
    heartbeat_seconds: Annotated[
        float, Field(ge=0.05, le=3600), Keyword("HEARTBEATINTERVAL", Cursor.seconds)
    ] = 1
    autorecover: Annotated[bool, Keyword("AUTORECOVER")] = False
    trail: Annotated[Path, Keyword("EXTTRAIL", handler=_exttrail)]
    trail_megabytes: Annotated[int, Field(ge=1, le=100_000)] = 500
    archive: Annotated[Path | None, Keyword("ARCHIVETRAIL", _archivetrail)] = None
    encrypt_key: Annotated[
        InstanceOf[KeySource] | None,
        Keyword(("ENCRYPTTRAIL", "NOENCRYPTTRAIL"), handler=read_encrypttrail),
        FileOnly("ENCRYPTTRAIL"),
    ] = None

    # Tables
    table_rules: Annotated[
        tuple[InstanceOf[TableRule], ...],
        Keyword("TABLE", handler=read_table),
        Keyword(SWITCH_KEYWORDS, handler=read_switch),
    ]
    excluded_tables: Annotated[
        tuple[InstanceOf[TablePattern], ...],
        Keyword("TABLEEXCLUDE", Cursor.table_pattern),
        Keyword("SCHEMAEXCLUDE", Cursor.schema_pattern),
    ] = ()
    mask_key: Annotated[
        InstanceOf[KeySource] | None, Keyword("MASKKEY", handler=read_mask_key), FileOnly("MASKKEY")
    ] = None
    filter_tables: Annotated[tuple[Name, ...], Keyword("TRANLOGOPTIONS FILTERTABLE", _filtertable)] = ()
    publications: Annotated[
        tuple[str, ...],
        Keyword("PUBLICATION", lambda cursor: cursor.identifier("a publication's name"), repeats=True),
        Keyword("TRANLOGOPTIONS STREAMINGOPTIONS", handler=_streamingoptions),
    ] = ()
    ddl: Annotated[tuple[InstanceOf[DdlClause], ...], Keyword("DDL", handler=read_ddl), FileOnly("DDL")] = ()

    # Loads
    initial_load: Annotated[bool, Keyword(("INITIALLOAD", "INITIALLOADOPTIONS USESNAPSHOT"))] = False
    autoreload_megabytes: Annotated[
        int | None,
        Field(ge=0),
        Keyword("AUTORELOAD", handler=_autoreload),
        Keyword("NOAUTORELOAD", lambda _: None),
    ] = 10240
    load_connections: Annotated[
        int, Field(ge=1, le=16), Keyword("LOADOPTIONS CONNECTIONS", Cursor.integer)
    ] = 1
    load_rows_per_second: Annotated[
        int | None, Field(ge=1), Keyword("LOADOPTIONS ROWSPERSECOND", Cursor.integer)
    ] = None
    load_chunk_kilobytes: Annotated[
        int, Field(ge=1, le=16384), Keyword("LOADOPTIONS CHUNKKILOBYTES", Cursor.integer)
    ] = 8192

    # YugabyteDB
    plugin: Annotated[
        Literal["yboutput", "pgoutput"] | None,
        Keyword("PLUGIN", lambda cursor: cursor.option("YBOUTPUT", "PGOUTPUT").lower()),
    ] = None
    lsn_type: Annotated[
        Literal["SEQUENCE", "HYBRID_TIME"],
        Keyword("LSNTYPE", lambda cursor: cursor.option("SEQUENCE", "HYBRID_TIME")),
    ] = "SEQUENCE"
    refresh_seconds: Annotated[float | None, Field(gt=0), Keyword("REFRESHINTERVAL", Cursor.seconds)] = None
    tserver_http_port: Annotated[Port, Keyword("GFLAGPORTS TSERVER", Cursor.integer)] = 9000
    master_http_port: Annotated[Port, Keyword("GFLAGPORTS MASTER", Cursor.integer)] = 7000

    @field_validator("sourcedb")
    @classmethod
    def _is_understood_by_libpq(cls, sourcedb: SecretStr) -> SecretStr:
        libpq_options(sourcedb.get_secret_value())
        return sourcedb

    @field_validator("trail")
    @classmethod
    def _is_local(cls, trail: Path) -> Path:
        if isinstance(trail, ArchiveUrl):
            raise ValueError("an Extract writes a local EXTTRAIL; name the bucket with ARCHIVETRAIL")
        return trail

    @field_validator("archive")
    @classmethod
    def _is_in_a_bucket(cls, archive: Path | None) -> Path | None:
        if archive and not isinstance(trail_path(archive), ArchiveUrl):
            raise ValueError("ARCHIVETRAIL takes a URL like s3://bucket/prefix/ea")
        return archive and require_prefix(archive)

    @field_validator("publications")
    @classmethod
    def _each_once(cls, publications: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(publications))

    def writes(self, trail: Path) -> bool:
        """Say whether a reader's EXTTRAIL is this Extract's trail, or its archive."""
        return trail == self.archive or trail.resolve() == self.trail.resolve()

    def records(self, kind: Kind) -> bool:
        """Say whether objects of this kind are recorded even if no other needs them.

        All are, unless DDL excludes the kind, or includes only other kinds.
        """
        if any(kind in clause.kinds and not clause.includes for clause in self.ddl):
            return False
        named = [clause.kinds for clause in self.ddl if clause.includes]
        return kind in TABLE_KINDS or not named or any(kind in kinds or not kinds for kinds in named)

    def mask_secret(self) -> bytes:
        """Read MASKKEY's key, or raise if it is missing or malformed.

        A file without MASKKEY gets a random key, for the backlog of a HASH that was removed with it.
        """
        return self.mask_key.load().secret if self.mask_key else secrets.token_bytes(KEY_BYTES)

    @property
    def tables(self) -> tuple[TablePattern, ...]:
        return tuple(rule.pattern for rule in self.table_rules)

    @property
    def writing_key(self) -> KeySource | None:
        return self.encrypt_key

    @property
    def trail_file_bytes(self) -> int:
        return self.trail_megabytes << 20
