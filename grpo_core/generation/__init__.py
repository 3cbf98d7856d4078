"""Engines, and the sampler that keeps them busy."""
