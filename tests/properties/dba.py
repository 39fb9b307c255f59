"""The only reasons for which a run may be red, and what the docs ask of the DBA for each.

Each is something that the script itself has done: it has put rows, a view or a column of its own on the
target, or has written a table's name, an exclusion, NOAUTORELOAD, or no INITIALLOAD. A migration alone is
never one.
"""

import re

from tests.properties.catalog import is_excluded, quote, tables

_REFUSED_BY_A_ROW = re.compile(r"\(2[23][0-9P]{3}\)")
_WAYS_TO_RELEASE = "exclude it too|in a TABLE statement|table add"
_SUSPECTED = "has lost a withheld column"


def unequal(report):
    results = report.get("tables", ())
    return [r for r in results if r["differing_rows"] or r["not_compared"] or r.get("problems")]


def waits_for_decision(text):
    return bool(re.search(_WAYS_TO_RELEASE, text))


def _place(result):
    return result["schema"], result["table"]


def _secrets(table):
    return ", ".join(str(column) for column in table.columns if is_excluded(column.name))


def _statement(table):
    if is_excluded(table.name):
        return f"TABLEEXCLUDE {table}\n"
    return f"TABLE {table}" + f", COLSEXCEPT ({_secrets(table)})" * bool(_secrets(table)) + ";\n"


class Dba:
    def __init__(self, site):
        self._site, self._oracle = site, site.oracle
        self._extract_file = site.home / "params" / "EXT1.prm"
        self.crowded = set()
        """The OIDs of the target's tables that have had rows of its own."""
        self._has_waited_for_first_loads = False

    def acts(self, stops, report, own_rows):
        """Remove one cause of a red verdict, and tell whether there was one."""
        results = unequal(report)
        remedies = {
            "first loads": lambda: self._wait_for_first_loads(stops),
            "a name in the file": lambda: self._correct_names(stops),
            "exclusion": lambda: self._decide_on_waiting_tables(results),
            "own view": lambda: self._drop_views(stops),
            "own generated column": lambda: self._drop_generated_columns(stops),
            "own rows": lambda: self._give_up_own_rows(stops, results, own_rows),
            "NOAUTORELOAD": lambda: self._reload(results),
        }
        cause = next((cause for cause, remedy in remedies.items() if remedy()), None)
        self._site.counts[f"red by {cause}"] += bool(cause)
        return bool(cause)

    def _wait_for_first_loads(self, stops):
        """Without INITIALLOAD, the Replicat asks for the loads, and the Extract must run once more."""
        is_due = not self._has_waited_for_first_loads and not self._oracle.says("EXT1", "INITIALLOAD")
        self._has_waited_for_first_loads = True
        return is_due and " is stale" in stops

    def _decide_on_waiting_tables(self, results):
        """A table that the file may or may not leave out waits until a statement names it.

        A new table that has no secret may yet be suspected of one. No statement releases it while a wildcard
        has a column list, so it is added, as its message says.
        """
        if not any(self._oracle.says("EXT1", word) for word in ("TABLEEXCLUDE", "COLSEXCEPT", "MASK")):
            return False
        now = self._site.source_end.tables()
        waiting = [r for r in results if waits_for_decision(str(r)) and _place(r) in now]
        for result in waiting:
            table = now[_place(result)]
            if _SUSPECTED in str(result) and not (is_excluded(table.name) or _secrets(table)):
                self._site.command("table", "add", "EXT1", str(table))
        lines = [_statement(now[_place(result)]) for result in waiting]
        self._extract_file.write_text(self._extract_file.read_text() + "".join(lines))
        return bool(lines)

    def _correct_names(self, stops):
        """A TABLE statement that names a table must be corrected once that is renamed."""
        if "correct or remove its TABLE statement" not in stops:
            return False
        text, now = self._extract_file.read_text(), self._site.source_end.tables().values()
        lines = [line for line in text.splitlines(keepends=True) if not re.match(r"TABLE [^*]", line)]
        lines += [_statement(table) for table in now if not is_excluded(table.name) and _secrets(table)]
        return self._extract_file.write_text("".join(lines))

    def _drop_views(self, stops):
        views = self._oracle.views_of_dropped_tables() if "depend" in stops else []
        for view in views:
            self._site.target(f"DROP VIEW public.{view}")
        return bool(views)

    def _drop_generated_columns(self, stops):
        """A premade table may compute a column of its own from one that is excluded later."""
        found = re.findall(r"generated expression of column (\w+) of table (.+?) uses it", stops)
        own = {(column, table) for column, table in found if is_excluded(column)}
        for column, table in own:
            self._site.target(f"ALTER TABLE {table} DROP {column}")
        return bool(own)

    def _give_up_own_rows(self, stops, results, way):
        """They show in `compare`, hold up a reload, and can break a later constraint or bound."""
        concerned = [r for r in results if self._oracle.copy_oid(_place(r)) in self.crowded]
        if not concerned and not _REFUSED_BY_A_ROW.search(stops):
            return False
        if (way == "move" or not concerned) and self._delete_own_rows():
            return True
        return self._repair([r for r in concerned if r["is_held"] or r["needs_reload"]])

    def _delete_own_rows(self):
        target, count = self._site.target_end, 0
        for table in tables(target.reader).values():
            where = f"FROM ONLY {table} WHERE tag ~ '^own'"
            if table.oid in self.crowded and target.reader.execute(f"SELECT {where}").rowcount:
                count += not target.execute(f"DELETE {where}")
        self._oracle.release_own_rows(self.crowded)
        return bool(count)

    def _reload(self, results):
        """Only a table that says it is stale is loaded, and never one whose rows merely differ."""
        stale = [result for result in results if result["needs_reload"] and result["not_compared"]]
        return self._oracle.says("EXT1", "NOAUTORELOAD") and self._repair(stale)

    def _repair(self, results):
        for place in map(_place, results):
            report = self._site.report("compare", "REP1", quote(*place), "--repair")
            self._oracle.release_own_rows({self._oracle.copy_oid(_place(r)) for r in unequal(report)})
        return bool(results)
