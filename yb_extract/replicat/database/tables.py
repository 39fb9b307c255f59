"""Takes each table through the trail's events: layouts, gaps, loads and truncates."""

import logging

from yb_extract.errors import Code, YbxError
from yb_extract.params.mapping import Route
from yb_extract.replicat.database import catalog, staging
from yb_extract.replicat.database.applier import Applier
from yb_extract.replicat.database.copies import Copy
from yb_extract.replicat.database.destination import Destination, Mode, destination_of
from yb_extract.replicat.database.failures import is_about_a_row
from yb_extract.replicat.database.obstacles import foreign_rows, shared_target
from yb_extract.replicat.database.server import TargetServer
from yb_extract.replicat.database.shaper import Shaper
from yb_extract.replicat.group import Replicat
from yb_extract.replicat.suspect import RowProblem
from yb_extract.service.daemon import Restart
from yb_extract.source.heartbeat import SCHEMA
from yb_extract.trail import TableEvent
from yb_extract.trail.layout import display_name
from yb_extract.trail.state import Name, TableState

log = logging.getLogger(__name__)


class Tables:
    """DDL waits until a table is next written or committed, because the gap of a layout comes behind it."""

    def __init__(
        self,
        replicat: Replicat,
        server: TargetServer,
        applier: Applier,
        shaper: Shaper,
        copies: dict[Name, Copy],
    ) -> None:
        self._replicat = replicat
        self._connection = server.connection
        self._applier = applier
        self._shaper = shaper
        self.copies = copies
        self.changed: set[Name] = set()
        """The copies whose state is yet to be stored."""
        self.destinations: dict[Name, Destination] = {}
        self._quiet_loads: set[Name] = set()

    def route(self, copy: Copy) -> Route:
        route = self._replicat.routes.route(copy.source)
        assert route, "only a mapped table is written"
        return route

    async def take_stock(self) -> None:
        """What has changed since the last session, in the parameter file or on the target."""
        for name, copy in self.copies.items():
            route = self._replicat.routes.route(name)
            if copy.target != (target := route.target if route else None):
                copy.reroute(target)
                self.changed.add(name)
        used = [copy for copy in self.copies.values() if copy.table_oid]
        await self._shaper.read([copy.target for copy in used if copy.target])
        await self._shaper.read([(SCHEMA, copy.staging) for copy in used if copy.staging])
        for copy in used:
            if copy.is_written and copy.target:
                await self._find_again(copy, copy.target)

    async def _find_again(self, copy: Copy, target: Name) -> None:
        table = self._shaper.tables.get(target)
        if table and table.oid != copy.table_oid:
            is_empty = table.is_writable and not await catalog.has_rows(self._connection, table)
            table = None if is_empty else await self._claim_table(copy, target)
        if table is None:
            copy.forget_target()
            self._hold(copy, TableState.STALE, "its target table was dropped, and needs a reload")
        elif copy.staging and (SCHEMA, copy.staging) not in self._shaper.tables:
            self._hold(
                copy, TableState.STALE, "the table that gathered its load was dropped; it needs a reload"
            )

    async def take(self, event: TableEvent) -> None:
        name = event.layout.qualified_name
        if name not in self.copies:
            route = self._replicat.routes.route(name)
            self.copies[name] = Copy(event.layout, route.target if route else None)
        copy = self.copies[name]
        if event.op == "truncate":
            if destination := await self.destination(name):
                await self._applier.begin()
                await self._connection.query(f"DELETE FROM {destination.table.own_rows}")
            return
        self.changed.add(name)
        self.destinations.pop(name, None)
        is_new_layout = event.layout.number != copy.layout.number
        copy.follow(event.layout)
        copy.partition_of = event.partition_of
        if event.op == "gap":
            await self._take_gap(copy, event)
        elif event.op == "layout":
            await self._take_layout(copy, is_new=is_new_layout)
        elif copy.target and event.op == "load_begin":
            await self._begin_load(copy, copy.target, event)
        elif copy.target and copy.state == TableState.LOADING:
            await self._end_load(copy, copy.target, event)

    async def _take_layout(self, copy: Copy, *, is_new: bool) -> None:
        if copy.state == TableState.NOT_CAPTURED:
            copy.hold(TableState.STALE, "it is captured again, and needs a load")
        elif copy.staging and is_new:
            await self._applier.begin()
            await staging.follow(self._connection, copy.staging, copy.layout)

    async def _take_gap(self, copy: Copy, event: TableEvent) -> None:
        has_left = event.state == TableState.NOT_CAPTURED
        self._hold(copy, TableState.NOT_CAPTURED if has_left else TableState.STALE, event.reason)
        if event.is_drop and copy.target and "DROPTABLE" in self._replicat.settings.allowed:
            await self._applier.begin()
            await self._shaper.read([copy.target])
            table = self._shaper.tables.get(copy.target)
            if table and table.oid == copy.table_oid:
                await self._shaper.run([f"DROP TABLE {table.sql_name}"], table)
                del self._shaper.tables[copy.target]
                copy.forget_target()

    def _hold(self, copy: Copy, state: TableState, reason: str) -> None:
        if copy.target:
            log.warning("%s %s is %s: %s", Code.TABLE_STALE.label, copy.layout.name, state, reason)
        copy.hold(state, reason)
        self.changed.add(copy.source)

    async def _begin_load(self, copy: Copy, target: Name, event: TableEvent) -> None:
        await self._applier.begin()
        table = await self._claim_table(copy, target)
        copy.hold(TableState.LOADING, event.reason)
        self._quiet_loads.add(copy.source)
        self._shaper.require_fit(copy, table)
        if not await catalog.has_rows(self._connection, table):
            copy.has_foreign_rows, copy.drops_indexes = False, True
        elif copy.has_foreign_rows and "REPLACEROWS" not in self._replicat.settings.allowed:
            raise foreign_rows(copy, target)
        else:
            copy.staging = staging.name_for(self._replicat.name, event.position)
            await staging.create(self._connection, copy.staging, copy.layout)

    async def _end_load(self, copy: Copy, target: Name, event: TableEvent) -> None:
        if copy.staging:
            await self._applier.begin()
            table = await self._claim_table(copy, target)
            await self._shaper.follow(copy, table)
            destination = destination_of(copy, self._shaper.tables[target], self.route(copy), Mode.LOADING)
            try:
                await staging.merge(self._connection, copy.staging, copy.layout, destination)
            except YbxError as error:
                if not (is_about_a_row(error) or isinstance(error, staging.FoldedRows)):
                    raise
                load = f"the load of {copy.layout.name} that ends at {event.position}"
                message = f"{load} does not fit {table.display_name}: {error.message}"
                raise RowProblem(
                    Code.ROW_REFUSED, message, "see `yb-extract schema diff NAME`, and mend the target", event
                ) from None
        copy.hold(TableState.LIVE, "")
        copy.is_loaded, copy.has_foreign_rows = True, False
        log.info("%s is loaded", display_name(*target))

    async def _claim_table(self, copy: Copy, target: Name) -> catalog.TargetTable:
        for other in self.copies.values():
            if other is not copy and other.target == target and other.table_oid:
                if other.state != TableState.NOT_CAPTURED:
                    raise shared_target(other, copy, target)
                other.forget_target()
                self.changed.add(other.source)
        self.changed.add(copy.source)
        parents = [route.target for name in copy.partition_of if (route := self._replicat.routes.route(name))]
        return await self._shaper.find_or_create(copy, target, parents)

    async def destination(self, name: Name) -> Destination | None:
        """Where the table's rows go now, if anywhere. It runs the DDL that is due."""
        copy = self.copies[name]
        if name not in self.destinations and copy.is_written:
            self.destinations[name] = await self._prepare(copy, self.route(copy))
            self.destinations[name].takes_plain_loads = (
                name in self._quiet_loads and copy.state == TableState.LOADING
            )
            self._quiet_loads.discard(name)
        return self.destinations.get(name)

    async def _prepare(self, copy: Copy, route: Route) -> Destination:
        if copy.staging:
            await self._applier.wait()
            await self._shaper.read([name := (SCHEMA, copy.staging)])
            if name not in self._shaper.tables:
                raise Restart
            return staging.destination_of(copy.layout, self._shaper.tables[name])
        if copy.is_behind:
            await self._applier.begin()
            await self._shaper.follow(copy, await self._claim_table(copy, route.target))
        table = self._shaper.tables[route.target]
        self._shaper.require_fit(copy, table)
        mode = Mode.RESOLVING if self._replicat.settings.handle_collisions else Mode.STRICT
        return destination_of(copy, table, route, Mode.LOADING if copy.state == TableState.LOADING else mode)

    async def catch_up_with_layouts(self) -> None:
        """So that DDL on an idle table reaches the target too."""
        for name in list(self.changed):
            if self.copies[name].is_behind and not self.copies[name].staging:
                await self.destination(name)
