"""Verifiers, and how their scores become a reward."""
