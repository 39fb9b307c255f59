"""A figure, its target, and the table of them in docs/performance.md."""

from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADING = "| Benchmark | Figure | Measured | Target | Met | Detail |\n|---|---|---|---|---|---|\n"


@dataclass(frozen=True)
class Figure:
    benchmark: str
    name: str
    value: float
    form: str
    """A format, such as `{:.2f}x` or `{:.0f} ms`."""
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    def row(self):
        target = met = ""
        if self.at_least is not None:
            target, met = f"≥ {self.form.format(self.at_least)}", self.value >= self.at_least
        elif self.at_most is not None:
            target, met = f"≤ {self.form.format(self.at_most)}", self.value <= self.at_most
        verdict = {"": "", True: "yes", False: "**no**"}[met]
        cells = self.benchmark, self.name, self.form.format(self.value), target, verdict, self.detail
        return f"| {' | '.join(cells)} |\n"


def with_figures(page, figures, order):
    """The page with new rows for the figures' benchmarks. The other benchmarks keep theirs."""
    before, heading, rest = page.partition(HEADING)
    assert heading, "the page has lost the heading of its table"
    table, _, after = rest.partition("\n\n") if rest.startswith("|") else ("", "", rest.lstrip("\n"))
    rows = {benchmark: [] for benchmark in order}
    measured = {figure.benchmark for figure in figures}
    for row in table.splitlines():
        if (benchmark := row.split("|")[1].strip()) in rows.keys() - measured:
            rows[benchmark].append(row + "\n")
    for figure in figures:
        rows[figure.benchmark].append(figure.row())
    return before + heading + "".join(row for some in rows.values() for row in some) + "\n" + after
