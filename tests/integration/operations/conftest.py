from tests.integration.replicat.conftest import pg_replicat, replicat_between

__all__ = ["pg_replicat", "replicat_between"]
