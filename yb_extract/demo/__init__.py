"""The whole product on a throwaway PostgreSQL server."""
