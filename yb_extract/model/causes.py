"""Why a table has a gap, as a value that programs can act on. A gap's `reason` says it to people."""

from enum import StrEnum


class GapCause(StrEnum):
    """What a gap means for a copy of the table. The values are stored."""

    MISSED_CHANGES = "missed_changes"
    """The table is still captured, and a load makes its copy correct again."""
    COLUMNS_HIDDEN = "columns_hidden"
    """Its masks or captured columns have changed, so a copy needs a load. The trail has missed no change."""
    DROPPED = "dropped"
    RENAMED = "renamed"
    """The name's last gap. If the table goes on with no break, `renamed_to` has its new name."""
    NEW_NAME = "new_name"
    """The table has just got this name, and missed nothing.

    A reader that has moved its copy from `renamed_from` ignores this gap. Any other reader needs a load.
    """
    REPLACED = "replaced"
    """Another table took its name."""
    GONE = "gone"
    """It was dropped or renamed while not captured. Unlike DROPPED, it never lets a reader drop a copy."""
    SHORT_LIVED = "short_lived"
    """It was created and dropped between two catalog readings, so its rows were not written."""
    NOT_SELECTED = "not_selected"
    INELIGIBLE = "ineligible"
    """The parameter file selects the table, but the Extract cannot capture it."""

    @property
    def frees_name(self) -> bool:
        """Whether the source no longer has the table under this name."""
        return self in (GapCause.DROPPED, GapCause.RENAMED, GapCause.REPLACED, GapCause.GONE)

    @classmethod
    def from_version_1(cls, state: str, reason: str) -> "GapCause | None":
        """Derive the cause from a state and reason that release 0.1.0 stored, since it stored no cause."""
        if state != "not captured":
            return None if state == "live" else cls.MISSED_CHANGES
        if reason == "it was dropped":
            return cls.DROPPED
        return next((cause for start, cause in _VERSION_1 if reason.startswith(start)), cls.INELIGIBLE)


_VERSION_1 = (
    ("it was dropped", GapCause.GONE),
    ("it was renamed to ", GapCause.RENAMED),
    ("another table took its name", GapCause.REPLACED),
    ("it is no longer among the tables to capture", GapCause.NOT_SELECTED),
    ("it was gone before the catalog could show", GapCause.SHORT_LIVED),
)
