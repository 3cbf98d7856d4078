"""The kinds of run: what a step reads, which loss it trains with, and how it is evaluated.

A new one is a subclass of `base.Objective`, a line in `catalogue.py`, and its settings' defaults in
`config/objectives.py`. If it trains, its loss goes in `NAME_update.py`.
"""
