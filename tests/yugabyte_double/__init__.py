"""A hostile stand-in for YugabyteDB: a wire-protocol proxy in front of PostgreSQL 15."""

from .double import Double
from .profiles import RELEASES

__all__ = ["RELEASES", "Double"]
