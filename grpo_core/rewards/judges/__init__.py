"""Rewards given by another language model."""
