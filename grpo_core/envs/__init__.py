"""Tools and environments, and the parsers that find calls to them."""
