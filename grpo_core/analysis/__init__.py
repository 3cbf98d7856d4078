"""Readers of stored runs: queries, the report, re-scoring and other formats."""
