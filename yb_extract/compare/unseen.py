"""What the source has and the trail does not know of, which a comparison of its tables would pass by."""

from yb_extract.extract import columns
from yb_extract.extract.checks.survey import open_catalog
from yb_extract.extract.scope import Scope
from yb_extract.params.settings import ExtractSettings
from yb_extract.source.server import Server
from yb_extract.trail.state import Name, TrailState


async def read_unseen(server: Server, settings: ExtractSettings, state: TrailState) -> dict[Name, str]:
    """Each such table that the Extract should capture, and why it cannot be compared."""
    scope = Scope.of(settings, server.dialect, state)
    unseen = {}
    for entry in (await open_catalog(settings, scope).read(server.control)).values():
        if not scope.selection.wants(entry.lineage):
            continue
        known = state.tables.get(entry.relation_id)
        if not known or known.name != entry.name:
            obstacle = scope.obstacle(entry)
            unseen[entry.name] = f"it is not captured: {obstacle or 'the Extract has yet to see it'}"
        elif columns.shape((known.source or known.layout).columns) != columns.shape(entry.columns):
            unseen[entry.name] = "its columns have changed, which the Extract has yet to see"
    return unseen
