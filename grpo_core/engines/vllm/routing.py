"""When vLLM can say which experts it chose for each token, and how it is asked to."""

import os
from typing import Any

import vllm
from packaging.version import Version
from vllm.platforms import current_platform

from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.interface import EngineSpec
from grpo_core.models.source import ModelSource

NO_ROUTING = (
    "routing_replay is off: vLLM reports its routing only on a GPU, with its prefix cache, which recurrent "
    "layers cannot use, and for some models only from release 0.32 on. Watch "
    "debug/vllm_vs_local_logprob_diff_mean."
)


def reports_routing(spec: EngineSpec, config: EngineConfig) -> bool:
    has_cache = config.vllm_enable_prefix_caching and not spec.is_recurrent
    if not (spec.routing and has_cache and current_platform.is_cuda()):
        return False
    if Version(vllm.__version__) >= Version("0.32"):
        return True
    return suits_early_releases(ModelSource(spec.model_folder).hf_config().get_text_config())


def suits_early_releases(text: Any) -> bool:
    """They know few of a config's names, and keep the routing beside the cache of a layer with no window."""
    has_count = any(hasattr(text, name) for name in ("num_experts", "n_routed_experts", "num_local_experts"))
    kinds = getattr(text, "layer_types", None) or ()
    sees_all = "full_attention" in kinds or not getattr(text, "sliding_window", None)
    return has_count and hasattr(text, "num_experts_per_tok") and sees_all


def routing_options() -> dict[str, Any]:
    """Call it before vLLM's processes start."""
    # A token's routing of 256 bytes would be a frame of its own, and vLLM 0.26 may overwrite a message of
    # several frames while it is being sent.
    os.environ["VLLM_MSGPACK_ZERO_COPY_THRESHOLD"] = str(2**30)
    return {"enable_return_routed_experts": True}
