"""Talks to the source database. A Replicat reaches its target with the same connections and dialects."""
