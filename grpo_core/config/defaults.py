"""What an unset setting comes to, where that depends on the objective, the model or the data."""

LEARNING_RATES = {"grpo": 1e-6, "sft": 2e-5, "dpo": 5e-7, "distill": 0.0}
GRPO_LORA_LEARNING_RATE = 1e-5
DPO_BETA = 5.0  # for the default loss, `dpo_norm`, whose margin is a mean over tokens
EXAMPLES_PER_STEP, DISTILLED_PER_STEP = 32, 256

LEAST_STEPS = 200
"""Of a GRPO run with no length given. More data than that takes one pass."""

RESPONSE_LENGTH, THINKING_RESPONSE_LENGTH = 2048, 8192

ASSUMED_PROMPT_LENGTH, ASSUMED_SEQ_LENGTH = 512, 2048
"""For estimates that are made before the data has been read, as by `grpo plan`."""

FROM_THE_DATA = ("max_prompt_token_length", "max_seq_length")
"""A run stores what these came to, but finds them again whenever it is resumed or branched."""

EDITION = 2
"""A default name hashes the settings less their defaults, and this. Raise it when a default that affects
learning changes, or two different runs could share a name; `store/migrations.py` finds the earlier names."""
