"""Change capture for YugabyteDB and PostgreSQL. The public Python API is `yb_extract.trail`."""

__version__ = "0.2.0"
VERSION_LINE = f"yb-extract {__version__}"
