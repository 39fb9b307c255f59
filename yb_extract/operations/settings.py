"""The settings of a group of either kind."""

from yb_extract.params.common import GroupSettings
from yb_extract.params.home import Home
from yb_extract.params.parser import load_replicat_settings, load_settings, program_of


def load_group_settings(home: Home, group: str) -> GroupSettings:
    is_replicat = program_of(home, group) == "REPLICAT"
    return load_replicat_settings(home, group) if is_replicat else load_settings(home, group)
