"""LiteLLM, loaded so that it calls nothing but the model, and what it knows about a model."""

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any

from grpo_core.common.errors import InputError

# LiteLLM would send these providers' requests to OpenAI, or nowhere.
_NEEDS_ADDRESS = {"hosted_vllm": "HOSTED_VLLM_API_BASE", "azure": "AZURE_API_BASE"}


@dataclass(frozen=True)
class JudgeModel:
    name: str
    context_length: int
    """Tokens of prompt and reply together."""
    prices: tuple[float, float] | None
    """Dollars per input token and per output token, if they are known."""


@functools.cache
def load_litellm() -> Any:
    """Takes seconds. Left to itself, LiteLLM fetches its price table and tokenizers, and reads any .env."""
    for table in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS"):
        os.environ.setdefault(f"LITELLM_LOCAL_{table}", "True")
    os.environ.setdefault("LITELLM_MODE", "PRODUCTION")
    try:
        import litellm
    except ImportError as error:
        raise InputError(f"Judges need LiteLLM: pip install 'grpo-flow[judge]' ({error})") from None
    litellm.disable_hf_tokenizer_download = True
    litellm.suppress_debug_info = True  # It prints to stdout, where `grpo score` writes its lines.
    return litellm


def find_model(flag: str, name: str, default_context: int) -> JudgeModel:
    """Raises InputError if the model cannot be called from this environment. Sends nothing."""
    litellm = load_litellm()
    try:
        provider = litellm.get_llm_provider(name)[1]
    except litellm.BadRequestError:
        raise InputError(
            f"--{flag} {name}: LiteLLM knows no such provider. Write PROVIDER/MODEL, "
            "as in openai/gpt-4.1-mini or hosted_vllm/Qwen/Qwen3-32B"
        ) from None
    if provider in _NEEDS_ADDRESS:  # Their keys are optional, or have alternatives.
        missing = [variable for variable in [_NEEDS_ADDRESS[provider]] if not os.environ.get(variable)]
    else:
        missing = [key for key in litellm.validate_environment(name)["missing_keys"] if "API_KEY" in key]
    if missing:
        raise InputError(f"--{flag} {name}: set {' or '.join(missing)} in the environment")

    info = {}
    with contextlib.suppress(Exception):  # Older versions raise a bare Exception for an unlisted model.
        info = litellm.get_model_info(name)
    prices = info.get("input_cost_per_token") or 0.0, info.get("output_cost_per_token") or 0.0
    return JudgeModel(name, info.get("max_input_tokens") or default_context, prices if any(prices) else None)


def count_tokens(model: str, messages: list[dict[str, str]]) -> int:
    """Exact for OpenAI's models, and an estimate for most others."""
    return load_litellm().token_counter(model=model, messages=messages)
