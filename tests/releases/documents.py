"""The JSON documents that outlive a process, and so must open in every later release."""

from yb_extract.daemon.state_folder import Request
from yb_extract.rowstore.tables import StoreState
from yb_extract.targets.kafka.position import SavedPosition
from yb_extract.targets.postgres.apply.row_checksum import RowChecksum
from yb_extract.targets.postgres.cutover_state import CutoverState
from yb_extract.targets.postgres.former_copies import FormerCopy
from yb_extract.targets.postgres.schema.parents import ParentTable
from yb_extract.targets.postgres.structure.links import Link, StructureProgress
from yb_extract.targets.postgres.table_state import TableCopy
from yb_extract.trail.archive.local_record import ArchiveRecord
from yb_extract.trail.archive.manifest import Manifest
from yb_extract.trail.file import Checkpoint
from yb_extract.trail.format import FileHeader
from yb_extract.trail.reader_requests import ReaderRequest
from yb_extract.trail.state import StateUpdate, TrailState

DOCUMENTS = {
    "file header": FileHeader,
    "trail state": TrailState,
    "state update": StateUpdate,
    "checkpoint": Checkpoint,
    "archive manifest": Manifest,
    "archive record": ArchiveRecord,
    "row store": StoreState,
    "operator request": Request,
    "reader request": ReaderRequest,
    "target table": TableCopy,
    "parent table": ParentTable,
    "former copy": FormerCopy,
    "link": Link,
    "structure progress": StructureProgress,
    "own rows": RowChecksum,
    "cutover": CutoverState,
    "kafka position": SavedPosition,
}
