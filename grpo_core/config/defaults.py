"""What an unset setting comes to, where that depends on the model or the data."""

LEAST_STEPS = 200
"""Of a GRPO run with no length given. More data than that takes one pass."""

RESPONSE_LENGTH, THINKING_RESPONSE_LENGTH = 2048, 8192

AGENT_PROMPT_LENGTH = 8192
"""An agent's prompts are not known beforehand, so it gets this much, or as much as the model has."""

ASSUMED_PROMPT_LENGTH, ASSUMED_SEQ_LENGTH = 512, 2048
"""For estimates that are made before the data has been read, as by `grpo plan`."""

FROM_THE_DATA = ("max_prompt_token_length", "max_seq_length")
"""A run stores what these came to, but finds them again whenever it is resumed or branched."""

EDITION = 2
"""A default name hashes the settings less their defaults, and this. Raise it when a default that affects
learning changes, or two different runs could share a name; `store/migrations.py` finds the earlier names."""
