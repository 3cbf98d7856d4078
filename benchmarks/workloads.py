"""The speed benchmark's model and prompts. The weights and rewards are random: only the shapes matter."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

# OLMo 2 1B's shape: 1.48B parameters.
SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 16}
QWEN_2_5 = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
}
QWEN_2_5 |= {"num_key_value_heads": 2, "tie_word_embeddings": True}  # the 1.5B model's shape
GEMMA_3_1B = {"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912, "head_dim": 256}
GEMMA_3_1B |= {"num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1}
GEMMA_3_1B |= {"sliding_window": 512}  # in all but every sixth layer
# Qwen3-MoE's layers, with 2.8B parameters, of which a token meets 0.6B. That is what one 80 GB card holds.
MIXTURE = {"model_type": "qwen3_moe", "hidden_size": 1536, "num_hidden_layers": 16, "head_dim": 128}
MIXTURE |= {"num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True}
MIXTURE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True}
MIXTURE |= {"router_aux_loss_coef": 0.0}  # TRL would add that loss, and we do not
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "tie_word_embeddings",
)
QWEN_3 = {
    "1.7B": (2048, 6144, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12_288, 36, 32, False),
    "14B": (5120, 17_408, 40, 40, False),
    "32B": (5120, 25_600, 64, 64, False),
}
TINY_SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    prompt_tokens: int
    max_response_tokens: int
    stop_tokens: int
    """How many ids end a response. A random model's lengths are geometric, with mean `vocabulary` / this."""
    trl_micro_batch: int = 2
    settings: dict[str, Any] = field(default_factory=dict)
    """Ours, beyond the defaults."""
    trl_engine_share: float = 0.4
    """Of the GPU's memory."""
    trl_async_engine_share: float = 0.33
    trl_settings: dict[str, Any] = field(default_factory=dict)
    """GRPOConfig fields that it needs in order to fit."""
    trl_tuning: dict[str, Any] = field(default_factory=dict)
    """GRPOConfig fields, for the run `trl-tuned`."""
    shape: dict[str, Any] = field(default_factory=SHAPE.copy)
    """Fields of the model's config. It is an Olmo 3, unless they give a `model_type`."""
    vocabulary: int = 100_352
    timed_steps: int = 6
    run_steps: int = 1000
    """What the run is told. It is stopped long before, but only a long run compiles its engine."""
    free_gib: float | None = None
    """Of the card. Another process holds the rest."""

    @property
    def positions(self) -> int:
        return max(self.prompt_tokens + self.max_response_tokens, 4096)


def cell(gib: int, training: str, size: str, tokens: int) -> tuple[str, Workload]:
    """A model that so much memory must train with no memory flags, on two groups of samples this long."""
    shape = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128}
    shape |= dict(zip(_SIZES, QWEN_3[size], strict=True))
    settings = {"full": {}, "lora": {"use_peft": True}, "4bit": {"use_peft": True, "load_in_4bit": True}}
    workload = Workload(2, 8, tokens - 512, 512, 1, 1, settings[training], shape=shape, vocabulary=151_936)
    # TRL's weights are float32 unless it is told, and it would then need twice the memory.
    leanest = {"model_init_kwargs": {"dtype": "bfloat16"}, "vllm_enable_sleep_mode": gib < 80}
    return f"{gib}-{training}-{size}", replace(
        workload,
        free_gib=gib if gib < 80 else None,
        timed_steps=2,
        run_steps=12,
        trl_engine_share=0.14 if gib < 80 else 0.35,
        trl_settings=leanest,
    )


LESS_WORK = {
    "use_liger_kernel": True,
    "tf32": True,
    "gradient_checkpointing": False,
    "vllm_importance_sampling_correction": False,
    "generation_kwargs": {"detokenize": False},
    "vllm_gpu_memory_utilization": 0.24,  # the rest is for activations
}
# Its steps end unevenly, so more of them are timed.
REASONING = Workload(32, 8, 256, 3072, 131, trl_micro_batch=4, trl_tuning=LESS_WORK, timed_steps=10)
LONG_PROMPT = Workload(16, 16, 1024, 256, 1, trl_micro_batch=8, trl_tuning=LESS_WORK)
WORKLOADS = {
    "long-prompt": LONG_PROMPT,
    "gemma": replace(LONG_PROMPT, shape=GEMMA_3_1B, vocabulary=262_144),
    "mixture": replace(LONG_PROMPT, shape=MIXTURE, vocabulary=151_936, trl_engine_share=0.2),
    "reasoning": REASONING,
    "reasoning-gqa": replace(
        REASONING,
        shape=QWEN_2_5,
        vocabulary=151_936,
        stop_tokens=198,
        # It has more layers' activations to hold, and needs a smaller cache.
        trl_tuning=LESS_WORK | {"per_device_train_batch_size": 2},
        trl_async_engine_share=0.2,
    ),
    "tiny": Workload(2, 2, 8, 8, 5000, shape=TINY_SHAPE),  # to try the scripts on a CPU
}
CELLS = dict(
    [
        cell(22, "full", "1.7B", 4096),
        cell(22, "lora", "4B", 8192),
        cell(22, "4bit", "8B", 8192),
        cell(80, "full", "4B", 8192),
        cell(80, "full", "8B", 8192),
        cell(80, "lora", "14B", 32_768),
        cell(80, "4bit", "32B", 8192),
    ]
)
WORKLOADS |= CELLS


def reward(samples: list[Any]) -> list[float]:
    return [random.random() for _ in samples]


def write_model(folder: Path, name: str) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

    shape, vocabulary = WORKLOADS[name].shape, WORKLOADS[name].vocabulary
    olmo = {"model_type": "olmo3", "layer_types": ["full_attention"] * shape["num_hidden_layers"]}
    config = AutoConfig.for_model(
        vocab_size=vocabulary,
        max_position_embeddings=WORKLOADS[name].positions,
        eos_token_id=vocabulary - 1,
        pad_token_id=None,
        **shape if "model_type" in shape else olmo | shape,
    )
    if name in CELLS:
        from random_model import write_random_model

        write_random_model(config, folder, in_four_bits="load_in_4bit" in WORKLOADS[name].settings)
        GenerationConfig(eos_token_id=stop_token_ids(WORKLOADS[name])).save_pretrained(folder)
    else:
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.generation_config.eos_token_id = stop_token_ids(WORKLOADS[name])
        model.save_pretrained(folder)

    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(vocabulary)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    eos, template = f"w{vocabulary - 1}", "{{ messages[0].content }}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, pad_token=eos, chat_template=template
    )
    tokenizer.save_pretrained(folder)


def stop_token_ids(workload: Workload) -> list[int]:
    return list(range(workload.vocabulary - workload.stop_tokens, workload.vocabulary))


def write_prompts(path: Path, workload: Workload, steps: int) -> None:
    """Enough that none is used twice."""
    words, rng = [f"w{i}" for i in range(1000, min(90_000, workload.vocabulary // 10 * 9))], random.Random(0)
    prompts = (
        " ".join(rng.choices(words, k=workload.prompt_tokens)) for _ in range(workload.prompts * steps)
    )
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


if __name__ == "__main__":
    import sys

    write_model(Path(sys.argv[1]), sys.argv[2])
