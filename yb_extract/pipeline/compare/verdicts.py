"""Gathers the result of each table that a comparison covers, on any kind of target."""

from collections.abc import Awaitable, Callable

from yb_extract.daemon.monitoring.status import read_status
from yb_extract.daemon.state_folder import Proof
from yb_extract.errors import Code, YbxError
from yb_extract.model.derived import source_of
from yb_extract.model.layout import display_name
from yb_extract.model.names import Name
from yb_extract.pipeline.compare import coverage
from yb_extract.pipeline.compare.facts import SourceFacts
from yb_extract.pipeline.compare.results import Problem, TableResult
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.trail.state import Table


class Verdicts:
    """Has a result for each copy of the tables that `wants` accepts, and of those beneath them."""

    def __init__(self, facts: SourceFacts, wants: Callable[[Name], bool]) -> None:
        self._facts, self._wants = facts, wants
        self._results: dict[Name, TableResult] = {}

    def __getitem__(self, name: Name) -> TableResult:
        """Return the result of a copy. A table's plain one has the table's name."""
        route = self._facts.replicat.routes.route(name)
        assert route, "only a mapped table is judged"
        derived_name = name if route.is_derived else None
        result = TableResult(*source_of(name), display_name(*route.target), derived_name=derived_name)
        return self._results.setdefault(name, result)

    def is_chosen(self, name: Name) -> bool:
        return any(map(self._wants, (name, *self._facts.source_tree.ancestors(name))))

    def comparable_tables(self) -> list[Table]:
        return [table for table in coverage.comparable_tables(self._facts) if self.is_chosen(table.name)]

    async def add_undelivered(self, unclaimed: Callable[[set[Name]], Awaitable[set[Name]]]) -> None:
        """Note the tables that the files ask for, and whose rows do not arrive."""
        for name, problem in (
            await coverage.find_undelivered(self._facts, self.is_chosen, unclaimed)
        ).items():
            for copy in self._facts.routes_of(name):
                self[copy].not_compared, self[copy].fix = problem.message, problem.fix
        for name, problems in coverage.find_undelivered_members(self._facts, self.is_chosen).items():
            routes, is_partitioned = self._facts.routes_of(name), self._facts.source_tree.is_partitioned(name)
            self.add({copy: problems for copy in routes if is_partitioned or not routes[copy].omits_children})

    def add(self, found: dict[Name, list[Problem]]) -> None:
        for name, problems in found.items():
            self[name].problems += problems

    def proofs(self, copies: dict[Name, TableCopy]) -> list[Proof]:
        """Return a proof for each copy that has lacked changes, and whose every value was found equal."""
        return [
            Proof(name, copy.discards)
            for name, result in self._results.items()
            if (copy := copies.get(name)) and copy.discards and copy.mirrors_source
            if result.is_equal and result.source_rows is not None
            if not (result.rows_in_flight or result.columns_left_out)
        ]

    def add_reported(self, found: dict[Name, Problem], copies: dict[Name, TableCopy]) -> None:
        """Add the Replicat's own report, but only where the comparison found nothing, as it says less."""
        unequal = {name for name, result in self._results.items() if not result.is_equal}
        for name, problem in found.items():
            copy = copies.get(name)
            family = {name, *copy.parents} if copy else {name}
            if any(self.is_chosen(source_of(one)) for one in family) and unequal.isdisjoint(family):
                self[name].problems.append(problem)
                self[name].needs_reload = bool(copy and (copy.discards or copy.uncleared))

    def final(self) -> list[TableResult]:
        if not self._results:
            message = f"{self._facts.replicat.name} has no such table to compare"
            raise YbxError(Code.USAGE, message, "`yb-extract check NAME` lists them")
        results = sorted(self._results.values(), key=lambda result: (result.name, result.target))
        _note_stops(self._facts, results)
        return results


def _note_stops(facts: SourceFacts, results: list[TableResult]) -> None:
    """Mark equal tables as not compared if the slot is lost, or their changes wait for a failed group."""
    if not (facts.has_slot or facts.extract.is_running):
        for result in (result for result in results if result.is_equal):
            result.not_compared = f"{facts.extract.name} has lost its slot, so no change arrives any more"
            result.fix = f"`yb-extract recover {facts.extract.name}`"
    for group in (facts.replicat, facts.extract):
        status = read_status(group.folder.status)
        if not (status and status.status == "ABENDED") or group.is_running:
            continue
        for result in results:
            if result.rows_in_flight and not (result.differing_rows or result.not_compared):
                count = f"{result.rows_in_flight:,}"
                result.not_compared = f"{count} rows await changes, and {group.name} has stopped on an error"
                result.fix = f"see `yb-extract info {group.name}`, and start it again"
