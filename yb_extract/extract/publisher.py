"""Keeps our own publication in step with the parameter file, and says what a DBA must do where we cannot."""

import logging
import time
from collections.abc import Callable, Iterable

from yb_extract.errors import Code
from yb_extract.extract.eligibility import obstacle
from yb_extract.extract.ledger import Ledger
from yb_extract.params.names import Selection
from yb_extract.source import publications
from yb_extract.source.catalog import CatalogTable
from yb_extract.source.connection import Connection
from yb_extract.source.dialect import Dialect
from yb_extract.source.faults import NEW_SLOT, ServerError
from yb_extract.source.publications import Name

log = logging.getLogger(__name__)

_DEFAULT_UNTRACKED_SECONDS = 4 * 3600
_UNTRACKED_MARGIN = 0.9


def tables_to_add(
    catalog: Iterable[CatalogTable], selection: Selection, dialect: Dialect, plugin: str
) -> list[CatalogTable]:
    return [
        table
        for table in catalog
        if selection.wants(table.lineage) and not table.is_published and not obstacle(table, dialect, plugin)
    ]


def tables_to_drop(catalog: Iterable[CatalogTable], selection: Selection) -> list[CatalogTable]:
    return [table for table in catalog if table.is_listed and not selection.wants(table.lineage)]


def publish_by_hand(table: CatalogTable, publication: str) -> str:
    statement = publications.add_tables_sql(publication, [table.name])
    return f"it is not in the publication; its owner or a DBA can run: {statement}"


class Publisher:
    def __init__(self, ledger: Ledger, dialect: Dialect, selection: Selection) -> None:
        self._ledger = ledger
        self._dialect = dialect
        self._selection = selection
        self._publication = ledger.registration.publications[0]
        self._refusals: dict[int, str] = {}
        self.untracked_after_seconds: float = _DEFAULT_UNTRACKED_SECONDS
        self.clock_offset_seconds = 0.0

    def why_unpublished(self, table: CatalogTable) -> str:
        if found := obstacle(table, self._dialect, self._ledger.registration.slot.plugin):
            return str(found)
        if self._is_untracked(table):
            return f"YugabyteDB has stopped tracking it, and publishing it would break the stream; {NEW_SLOT}"
        by_hand = publish_by_hand(table, self._publication)
        refusal = self._refusals.get(table.relation_id)
        return f"{refusal}, so {by_hand}" if refusal else by_hand

    async def sync(self, connection: Connection, catalog: dict[int, CatalogTable]) -> bool:
        """True if the publication changed."""
        registration = self._ledger.registration
        if not registration.owns_publication:
            return False
        wanted = tables_to_add(catalog.values(), self._selection, self._dialect, registration.slot.plugin)
        adding = [table for table in wanted if table.is_owned and not self._is_untracked(table)]
        dropping = tables_to_drop(catalog.values(), self._selection)
        earlier_refusals, self._refusals = self._refusals, {}
        added = await self._alter(connection, publications.add_tables_sql, adding, earlier_refusals)
        dropped = await self._alter(connection, publications.drop_tables_sql, dropping, earlier_refusals)
        return added or dropped

    async def _alter(
        self,
        connection: Connection,
        statement: Callable[[str, list[Name]], str],
        tables: list[CatalogTable],
        earlier_refusals: dict[int, str],
    ) -> bool:
        """All at once, and by halves after a refusal, so that one locked table does not hold up the rest."""
        if not tables:
            return False
        try:
            await connection.query(statement(self._publication, [table.name for table in tables]))
        except ServerError as error:
            if len(tables) > 1:
                halves = tables[: len(tables) // 2], tables[len(tables) // 2 :]
                return any([await self._alter(connection, statement, h, earlier_refusals) for h in halves])
            [table] = tables
            self._refusals[table.relation_id] = error.message
            if earlier_refusals.get(table.relation_id) != error.message:
                label = Code.PUBLICATION_UNSUITABLE.label
                log.warning(
                    "%s cannot publish or unpublish %s yet: %s", label, table.display_name, error.message
                )
            return False
        return True

    def _is_untracked(self, table: CatalogTable) -> bool:
        """It must be polled, which takes a refresh, before the slot reaches the age at which it gives up."""
        registration = self._ledger.registration
        if table.relation_id not in registration.untracked_at_risk:
            return False
        age_seconds = time.time() + self.clock_offset_seconds - registration.created_micros / 1e6
        return (
            age_seconds + (registration.refresh_seconds or 0)
            > self.untracked_after_seconds * _UNTRACKED_MARGIN
        )
