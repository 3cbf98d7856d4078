"""vLLM's async engine behind the engine interface."""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import vllm
from numpy.typing import NDArray
from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from grpo_core.common.errors import ProcessLost
from grpo_core.common.rollouts import Completion, TopTokens
from grpo_core.config.hardware import EngineConfig
from grpo_core.engines.interface import Engine, EngineSpec, Request
from grpo_core.engines.vllm.releases import is_tested_release
from grpo_core.engines.vllm.routing import NO_ROUTING, reports_routing, routing_options
from grpo_core.models.families import FAMILIES
from grpo_core.models.source import ModelSource
from grpo_core.planning.memory import PREFILL_TOKENS, EngineMemory

PLAIN_NAMES, WITH_ADAPTERS = "plain_names", "with_adapters"  # the loaders that worker.py registers
REASONS_FILE = "GRPO_VLLM_REASONS"  # the variable that tells it where to say why vLLM failed
_WORKER = "grpo_core.engines.vllm.worker.WorkerExtension"
_GROUPED_WORKER = "grpo_core.engines.vllm.grouped_attention.GroupedWorkerExtension"
# Decode steps keep their CUDA graphs. Those of other steps need the compiler to cut attention out of them.
_UNCOMPILED: dict[str, Any] = {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}


class VllmEngine(Engine):
    """Construct it inside the event loop that will call it."""

    def __init__(self, spec: EngineSpec, config: EngineConfig, memory: EngineMemory) -> None:
        self._reasons = NamedTemporaryFile("r")  # noqa: SIM115
        os.environ[REASONS_FILE] = self._reasons.name
        try:
            self._llm = AsyncLLM.from_engine_args(engine_arguments(spec, config, memory))
        except RuntimeError as error:
            # It may pass: a GPU may not have been freed yet, or another engine may have taken its port.
            raise ProcessLost(f"vLLM did not start. {self._first_reason() or error}") from error
        cache = self._llm.vllm_config.cache_config
        super().__init__(spec, cache.kv_cache_size_tokens, shares_prompts=cache.enable_prefix_caching)
        self._is_seeded = spec.deterministic  # a generator for each sample slows the sampling kernel
        self._is_grouped, self._max_length = spec.decodes_in_groups, spec.max_length
        self._must_group = config.vllm_grouped_decode
        self._routing = spec.routing if reports_routing(spec, config) else None
        self._lacks_routing = spec.routing is not None and self._routing is None
        self.keeps_gpu_busy = _is_tested() and not self._routing and is_multi_step(self._llm.vllm_config)
        self.keeps_gpu_busy &= not config.vllm_enforce_eager
        self._transfer_seconds = spec.transfer_seconds
        self._transfer_deadlines: list[float] = []  # a dead sender's transfer may overlap its successor's
        self._ids = itertools.count()
        self._updates = 0
        # For each running request: (index of a token, policy version from that token on).
        self._version_changes: dict[str, list[tuple[int, int]]] = {}

    async def warm_up(self) -> None:
        """Kernels are tuned at the first request, in recurrent layers for longer than a heartbeat's limit."""
        await self._sample(Request(np.zeros(2, np.int32), 1, 2), 0)

    async def warnings(self) -> list[str]:
        return [NO_ROUTING] * self._lacks_routing + await self._grouping_warnings()

    async def _grouping_warnings(self) -> list[str]:
        """Call `warm_up` first. Its sample fits in any window, but CUDA graphs are made for the longest."""
        if not self._is_grouped:
            return []
        if any(await self._ask_workers("grouping_disagrees")):
            return [
                f"Grouped decoding is off, as it does not match the attention of vLLM {vllm.__version__}."
            ]
        if not self._must_group or any(await self._ask_workers("can_group", self._max_length)):
            return []
        return [
            "vllm_grouped_decode may change nothing here: it needs a layer that vLLM runs with "
            "FlashAttention, with heads of 64, 128 or 256 values, and with no sliding window shorter than "
            "the longest sample allowed."
        ]

    async def receive(self, message: bytes) -> None:
        self._transfer_deadlines.append(deadline := time.monotonic() + self._transfer_seconds)
        try:
            failures = await self._ask_workers("receive_weights", message)
        finally:
            self._transfer_deadlines.remove(deadline)
        if failure := next(filter(None, failures), None):
            raise RuntimeError(failure)

    async def check(self) -> None:
        # Workers take one call at a time, so they cannot answer while they wait for a transfer.
        if self._llm.errored or time.monotonic() > max(self._transfer_deadlines, default=0):
            await self._ask_workers("answer")

    def close(self) -> None:
        self._llm.shutdown()
        self._reasons.close()

    async def _pause(self) -> None:
        # Clearing the cache would make every running request prefill again.
        await self._answer(self._llm.pause_generation(mode="keep", clear_cache=False))

    async def _sleep(self) -> None:
        """Running requests lose their cache, and will read their tokens again. The weights wait on the host.

        The workers are told directly, since the engine's own `wake_up` would resume with the old weights.
        """
        await self._answer(self._llm.pause_generation(mode="keep", clear_cache=True))
        await self._ask_workers("sleep", level=1)

    async def _wake(self) -> None:
        await self._ask_workers("wake_up")

    def _running_tokens(self) -> int:
        return sum(length for _, length in self._running())

    def _mark_running(self) -> None:
        for changes, length in self._running():
            changes.append((length, self.version))

    def _running(self) -> Iterator[tuple[list[tuple[int, int]], int]]:
        """Each sample's version changes and length. Asking spares streaming every token through Python."""
        for state in self._llm.output_processor.request_states.values():
            if changes := self._version_changes.get(state.external_req_id):
                yield changes, state.detokenizer.num_output_tokens()

    async def _resume(self) -> None:
        self._updates += 1
        await self._answer(self._llm.resume_generation())

    async def _sample(self, request: Request, index: int) -> Completion:
        # The salt keeps a request from reusing a prefix that was cached under other weights.
        prompt = {"prompt_token_ids": request.prompt_P.tolist(), "cache_salt": str(self._updates)}
        request_id = str(next(self._ids))
        changes = self._version_changes[request_id] = [(0, self.version)]
        parameters = _parameters(request, _seed(request, index) if self._is_seeded else None)
        routing = self._routing if request.with_routing else None
        if self._routing:  # from the token that predicts the first of the response
            parameters.routed_experts_prompt_start = len(request.prompt_P) - 1
        try:
            with self._while_alive():
                (final,) = [output async for output in self._llm.generate(prompt, parameters, request_id)]
        finally:
            del self._version_changes[request_id]
        completion = _completion(final.outputs[0], changes)
        if routing is None:
            return completion
        routing_TLK = final.outputs[0].routed_experts[: len(completion.tokens_T)].astype(routing.dtype)
        if routing_TLK.shape != (len(completion.tokens_T), routing.layers, routing.chosen):
            raise RuntimeError(
                f"vLLM's routing has the shape {routing_TLK.shape}. Set --routing_replay false."
            )
        return replace(completion, routing_TLK=routing_TLK)

    async def _read(self, tokens_S: NDArray[np.int32], targets_T: NDArray[np.int64]) -> TopTokens:
        parameters = SamplingParams(
            max_tokens=1,
            prompt_logprobs=self._top_k,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        with self._while_alive():
            outputs = self._llm.generate(
                {"prompt_token_ids": tokens_S.tolist()}, parameters, str(next(self._ids))
            )
            (flat,) = [output.prompt_logprobs async for output in outputs]
        # A position's entries begin with the token that is really there.
        indices_TK = np.array(flat.start_indices)[targets_T, None] + np.arange(1, self._top_k + 1)
        return np.array(flat.token_ids, np.int32)[indices_TK], np.array(flat.logprobs, np.float32)[indices_TK]

    async def _ask_workers(self, method: str, *args: Any, **options: Any) -> list[Any]:
        return await self._answer(self._llm.collective_rpc(method, args=args, kwargs=options))

    async def _answer(self, call: Awaitable[Any]) -> Any:
        """If its engine process dies, vLLM fails the samples under way, but leaves any other call waiting."""
        answer = asyncio.ensure_future(call)
        try:
            with self._while_alive():
                await asyncio.wait([answer, self._llm.output_handler], return_when=asyncio.FIRST_COMPLETED)
                if not answer.done():
                    raise self._llm.dead_error
                return answer.result()
        finally:
            answer.cancel()

    @contextmanager
    def _while_alive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._llm.errored:
                reason = self._first_reason() or "The log has its last words."
                raise ProcessLost(f"vLLM's engine process died. {reason}") from error
            raise

    def _first_reason(self) -> str:
        """The run takes a leaner way only if this says that memory ran out."""
        self._reasons.seek(0)
        return self._reasons.readline().strip()


def engine_arguments(spec: EngineSpec, config: EngineConfig, memory: EngineMemory) -> AsyncEngineArgs:
    return AsyncEngineArgs(
        model=spec.model_folder,
        dtype=spec.dtype,
        seed=spec.seed,
        trust_remote_code=spec.trust_remote_code,
        max_model_len=spec.max_length,
        max_num_seqs=spec.max_samples,
        # A prompt's logprobs take a batch of float32 logits, for which vLLM sets no room aside.
        max_num_batched_tokens=2048 if spec.top_k else PREFILL_TOKENS,
        max_logprobs=max(spec.top_k, 1),
        tensor_parallel_size=config.width,
        distributed_executor_backend="mp" if config.width > 1 else "uni",
        gpu_memory_utilization=memory.utilization,
        kv_cache_memory_bytes=memory.cache_bytes,
        enable_sleep_mode=memory.sleeps,
        enforce_eager=config.vllm_enforce_eager,
        kv_cache_dtype="fp8" if spec.has_fp8_cache else "auto",
        enable_prefix_caching=config.vllm_enable_prefix_caching and not spec.is_recurrent,
        logprobs_mode="processed_logprobs",
        generation_config="vllm",  # not the model's
        worker_extension_cls=_GROUPED_WORKER if spec.decodes_in_groups else _WORKER,
        disable_log_stats=True,
        # Several steps at a time would lose all but one step's routing.
        **(routing_options() if reports_routing(spec, config) else _lean_options()),
        # The other kernels rearrange the experts' weights after loading, and an update would not.
        **({"moe_backend": "triton"} if spec.is_mixture and current_platform.is_cuda() else {}),
        **({} if spec.compiles else _UNCOMPILED),
        **_tower_options(spec),
        **_window_options(spec),
        **_recurrent_options(spec),
        **_adapter_options(spec),
    )


def is_multi_step(vllm_config: Any) -> bool:
    """Only vLLM's second model runner keeps on the device all that the next step needs."""
    return vllm_config.use_v2_model_runner and not vllm_config.model_config.is_hybrid


def _is_tested() -> bool:
    return is_tested_release() and (current_platform.is_cuda() or current_platform.is_cpu())


def _lean_options() -> dict[str, str]:
    """These extend classes that vLLM does not keep stable, so this module names and never imports them."""
    if not _is_tested():
        return {}
    worker = {"worker_cls": "grpo_core.engines.vllm.multi_step.MultiStepWorker"}
    return {
        "scheduler_cls": "grpo_core.engines.vllm.scheduler.build",
        **(worker if current_platform.is_cuda() else {}),
    }


def _window_options(spec: EngineSpec) -> dict[str, Any]:
    """vLLM may give a config's window to every layer when none is of the sliding kind."""
    source = ModelSource(spec.model_folder)
    if source.read_json("config.json").get("model_type") not in FAMILIES:
        return {}  # other models may slide without listing their layers
    hf = source.hf_config()
    kinds = getattr(hf, "layer_types", None) or ()
    is_unused = getattr(hf, "sliding_window", None) and "sliding_attention" not in kinds
    return {"hf_overrides": {"sliding_window": None}} if is_unused else {}


def _recurrent_options(spec: EngineSpec) -> dict[str, Any]:
    if not spec.is_recurrent:
        return {}
    if ModelSource(spec.model_folder).read_json("config.json").get("model_type") == "olmo_hybrid":
        return {"load_format": PLAIN_NAMES}
    return {} if find_spec("flashinfer") else {"gdn_prefill_backend": "triton"}


def _adapter_options(spec: EngineSpec) -> dict[str, Any]:
    """vLLM's cache of compiled code is keyed by `additional_config`, among other things."""
    adapters = {"rank": spec.lora_rank, "targets": sorted(spec.lora_targets)}
    return (
        {"load_format": WITH_ADAPTERS, "additional_config": {"adapters": adapters}} if spec.lora_rank else {}
    )


def _tower_options(spec: EngineSpec) -> dict[str, Any]:
    config = ModelSource(spec.model_folder).read_json("config.json")
    may_take_images = "text_config" in config or config.get("model_type") == "qwen3_5_text"
    return {"language_model_only": True} if may_take_images else {}


def _seed(request: Request, index: int) -> int:
    return int(np.random.SeedSequence((*request.seed, index)).generate_state(1)[0])


def _parameters(request: Request, seed: int | None) -> SamplingParams:
    return SamplingParams(
        seed=seed,
        max_tokens=request.max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        ignore_eos=True,  # the request names every token that stops it
        stop_token_ids=list(request.stop_token_ids),
        stop=list(request.stop_strings),
        detokenize=bool(request.stop_strings),
        skip_special_tokens=False,
        spaces_between_special_tokens=False,
        logprobs=0,
        flat_logprobs=True,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _completion(output: Any, version_changes: list[tuple[int, int]]) -> Completion:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with {output.finish_reason!r}.")
    tokens_T = np.array(output.token_ids, dtype=np.int32)
    logprobs_T = np.array(output.logprobs.logprobs, dtype=np.float32)[output.logprobs.start_indices]
    versions_T = np.empty_like(tokens_T)
    for start, version in version_changes:
        versions_T[start:] = version
    return Completion(tokens_T, logprobs_T, versions_T, output.finish_reason)
