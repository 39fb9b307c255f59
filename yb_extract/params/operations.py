"""The keywords and settings for watching a group."""

from pydantic_settings import BaseSettings

from yb_extract.params.draft import Readers

READERS = Readers()


class OperationsSettings(BaseSettings):
    pass
