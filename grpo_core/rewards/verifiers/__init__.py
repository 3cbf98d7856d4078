"""The rule-based verifiers. catalogue.py lists them by the names that `dataset` uses."""
