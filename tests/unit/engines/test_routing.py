"""Routing is asked of vLLM 0.26 only for a model that it would not fail on."""

import pytest
from transformers import AutoConfig

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "options", "suits"),
    [
        ("qwen3_moe", {}, True),
        ("deepseek_v3", {}, True),
        ("gpt_oss", {}, True),
        ("mixtral", {"sliding_window": 4096}, False),
        ("gemma4_text", {"num_experts": 8, "top_k_experts": 2}, False),
    ],
)
def test_early_releases_need_the_usual_names_and_a_layer_with_no_window(
    importing_vllm, model_type, options, suits
):
    with importing_vllm():
        from grpo_core.engines.vllm.routing import suits_early_releases

    assert suits_early_releases(AutoConfig.for_model(model_type, **options)) == suits
