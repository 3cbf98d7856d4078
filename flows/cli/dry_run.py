"""`--dry_run`: the checks of a start, then the run's length and its first row as the model will read it."""

import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from grpo_core.analysis.traces import check_traces
from grpo_core.common.errors import RunError
from grpo_core.common.redaction import redact, without_credentials
from grpo_core.config import RunConfig
from grpo_core.run.preflight import check_outputs_last, check_start, trial_failures
from grpo_core.run.setup import RunSetup, check_is_run_or_unused, output_dir_errors
from grpo_core.store.folder import RunFolder
from grpo_core.store.record import Origin
from grpo_flows.cli.terminal import printable, quiet_terminal

MAX_SHOWN_CHARS = 4000


def dry_run(config: RunConfig, origin: Origin | None = None) -> None:
    """Needs no GPU, Ray or Prefect server, and writes only to caches."""
    check_outputs_last(config, under_worker=False)
    with output_dir_errors(folder := RunFolder.of(config)):
        check_is_run_or_unused(folder)
    check_traces(config)
    with quiet_terminal(Path(os.devnull)):
        setup = check_start(config, origin)
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        with quiet_terminal(Path(log.name)):
            failures = trial_failures(setup, math.inf)
        printed = log.read().rstrip()
    rows = [
        ("Run folder", without_credentials(setup.folder.url)),
        ("Steps", _length(setup)),
        ("Limits", _limits(setup)),
        *_first_row(setup),
    ]
    if setup.inputs.episodes.tools or setup.inputs.episodes.agent:
        rows.append(("Tool parser", str(setup.config.tools.tool_parser_type)))
    if printed:
        rows.append(("Trials print", redact(printed)))
    for label, text in rows:
        print(f"{label:<14}{printable(_shortened(text))}".replace("\n", "\n" + " " * 14))
    if failures:
        raise RunError("\n".join(["A start would only warn of this, and go on.", *failures]))
    print("\nThe settings, model, data and rewards have passed their checks. Leave out --dry_run to start.")


def _length(setup: RunSetup) -> str:
    config, inputs, steps = setup.config, setup.inputs, setup.total_steps
    text = f"{steps:,}"
    if inputs.prompts:
        each, prompts = config.sampling.num_unique_prompts_rollout, len(inputs.prompts)
        text += f", each of {each} prompts: {steps * each / prompts:,.2f} passes over {prompts:,}"
        text += ", and more as groups are drawn again" * config.filters.active_sampling
    elif inputs.examples:
        text += f", each of up to {config.sizes.samples_per_step} of the {len(inputs.examples):,} examples"
    if setup.is_finished:
        return f"{text}\nThe run has already finished."
    kept = setup.stored_steps or (setup.origin.kept_steps if setup.origin else 0)
    return f"{text}\nStored already: {kept:,}" if kept else text


def _limits(setup: RunSetup) -> str:
    config = setup.config
    if not config.objective.samples:
        return f"{config.sizes.seq_length:,} tokens in a conversation"
    sizes = config.sizes
    text = f"{sizes.prompt_length:,} tokens in a prompt, and {sizes.response_length:,} in a response"
    if setup.inputs.episodes.agent:
        text = f"{sizes.max_sample_length:,} tokens in a context, and {sizes.response_length:,} in a reply"
    return text


def _first_row(setup: RunSetup) -> Iterator[tuple[str, str]]:
    inputs = setup.inputs
    tokenizer = Tokenizer.from_buffer(inputs.tokenizer_files["tokenizer.json"])

    def text(tokens: list[int]) -> str:
        return tokenizer.decode(tokens, skip_special_tokens=False)

    if prompts := inputs.prompts or inputs.eval_prompts:
        prompt = prompts[0]
        if len(prompt.tokens_P):
            yield "First prompt", text(prompt.tokens_P.tolist())
        else:
            yield "First row", prompt.columns
        for verifier, truth in zip(prompt.datasets, prompt.ground_truths, strict=True):
            yield "Ground truth", f"{truth} (for {setup.config.rewards.verifier_for(verifier)})"
    elif inputs.examples:
        sides = inputs.examples[0].to_pylist()
        yield "First prompt", text(sides[0]["prompt_tokens"])
        labels = ["Trained on"] if len(sides) == 1 else ["Chosen", "Rejected"]
        for label, side in zip(labels, sides, strict=True):
            masked = zip(side["response_tokens"], side["loss_mask"], strict=True)
            for is_trained, span in itertools.groupby(masked, lambda pair: pair[1]):
                yield label if is_trained else "Only read", text([token for token, _ in span])
    stops = [text([token]) for token in inputs.stop_token_ids]
    yield "Stops at", " ".join([*stops, *map(repr, setup.config.sampling.stop_strings or ())])


def _shortened(text: str) -> str:
    """Both ends are kept, since a template's faults show there."""
    if len(text) <= MAX_SHOWN_CHARS:
        return text
    half = MAX_SHOWN_CHARS // 2
    return f"{text[:half]}[... {len(text) - 2 * half:,} characters ...]{text[-half:]}"
