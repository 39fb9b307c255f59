"""A session's parts, for the jobs that work with several of them."""

from dataclasses import dataclass

from yb_extract.extract.capture import Capture
from yb_extract.extract.clock import Clock
from yb_extract.extract.ledger import Ledger
from yb_extract.extract.publisher import Publisher
from yb_extract.extract.pump import Pump
from yb_extract.extract.scope import Scope
from yb_extract.extract.sink import Sink
from yb_extract.extract.watcher import CatalogWatcher
from yb_extract.params.settings import ExtractSettings
from yb_extract.source.catalog import Catalog
from yb_extract.source.server import Server


@dataclass(frozen=True)
class Parts:
    settings: ExtractSettings
    server: Server
    scope: Scope
    catalog: Catalog
    ledger: Ledger
    capture: Capture
    pump: Pump
    sink: Sink
    clock: Clock
    watcher: CatalogWatcher
    publisher: Publisher
