"""Whether an agent of the Agents SDK learns: SmolLM2-135M-Instruct answers questions from a tool's records.

    python benchmarks/agent_learning.py --output_dir output

The model has never called a tool, so a short SFT first teaches it the form of a call, on other tools and
topics. Its answers there repeat any one field of the result. GRPO then has to teach the task: to look the
right item up, and to give the field that was asked for. The numbers are random, and only the tool has them.
Held-out rows ask about other goods, and the first evaluation is of the SFT's model.
"""

import argparse
import json
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from grpo_flows import GRPOTrainer, SFTTrainer
from grpo_flows.server.launcher import prefect_server

TEMPLATE = r"""
{%- for tool in tools or [] %}{% set f = tool.function %}
{{- '<|im_start|>system\nTool: ' ~ f.name ~ '(' ~ f.parameters.properties | join(', ') ~ ')<|im_end|>\n' }}
{%- endfor %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ (m.content or '') }}
{%- for call in m.tool_calls or [] %}{{ '<function_calls>' ~ call.function.name ~ '(' }}
{%- for key, value in call.function.arguments.items() %}{{ key ~ '=' ~ value | tojson }}{% endfor %}
{{- ')</function_calls>' }}{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

TOOLS = "search lookup atlas archive describe find_facts get_record query inspect library index survey"
KINDS = "name place thing animal word object subject target entry key topic title"
MEASURES = "age height width depth speed length score rank weight size volume level grade power range heat"
SUBJECTS = """river tower horse bridge tiger castle train planet forest engine whale island rocket lake eagle
ship violin desert wolf temple comet glacier robot canyon turtle palace volcano bicycle harbor falcon statue
tunnel camel garden dragon piano valley spider museum tractor moon cave shark church mirror drum owl barn"""
LESSONS = ("Tell me a fact about the {}.", "What do you know of the {}?", "Look the {} up, please.")

GOODS = "rice milk bread tea salt soap butter honey flour sugar coffee cheese juice pasta oil jam corn ham"
HELD_OUT_GOODS = "pepper cream garlic cake soup wine candy bacon vinegar mustard cereal chocolate"
QUESTIONS = {
    "price": "How much does the {} cost?",
    "stock": "How many packs of {} are left?",
    "aisle": "Where do I find the {}?",
}


def record(numbers: Mapping[str, int]) -> str:
    return ", ".join(f"{field}: {number}" for field, number in numbers.items())


def random_numbers(fields: Sequence[str], rng: random.Random) -> dict[str, int]:
    return dict(zip(rng.sample(fields, 3), rng.sample(range(10, 100), 3), strict=True))


def lessons(count: int, rng: random.Random) -> Iterator[dict]:
    for _ in range(count):
        name, kind, subject = (rng.choice(words.split()) for words in (TOOLS, KINDS, SUBJECTS))
        numbers = random_numbers(MEASURES.split(), rng)
        field = rng.choice(list(numbers))
        call = {"type": "function", "function": {"name": name, "arguments": {kind: subject}}}
        parameters = {"type": "object", "properties": {kind: {"type": "string"}}}
        messages = [
            {"role": "user", "content": rng.choice(LESSONS).format(subject)},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": record(numbers)},
            {"role": "assistant", "content": f"The {field} is {numbers[field]}."},
        ]
        tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
        yield {"messages": messages, "tools": [tool]}


def tasks(count: int, goods: str, rng: random.Random) -> Iterator[dict]:
    for _ in range(count):
        item, asked = rng.choice(goods.split()), rng.choice(list(QUESTIONS))
        task, numbers = QUESTIONS[asked].format(item), random_numbers(list(QUESTIONS), rng)
        yield {"task": task, "item": item, "record": record(numbers), "number": numbers[asked]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("output"))
    parser.add_argument("--held_out", type=int, default=512, help="episodes in an evaluation")
    parser.add_argument("--settings", type=json.loads, default={}, help="of the GRPO run, as a JSON object")
    options = parser.parse_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    (template := options.output_dir / "tools.jinja").write_text(TEMPLATE)
    rng, started = random.Random(0), time.monotonic()

    def show(step: int, metrics: Mapping[str, float]) -> None:
        names = ("loss/total_avg", "scores", "agent/calls", "agent/failure_rate", "eval/pass_at_1")
        shown = {name: round(metrics[name], 3) for name in names if name in metrics}
        print(json.dumps({"seconds": round(time.monotonic() - started), "step": step, **shown}), flush=True)

    both = {"output_dir": options.output_dir, "callbacks": show, "compile_model": False, "pack_length": 2048}
    both |= {"checkpoint_state_freq": -1, "model_dtype": "bfloat16"}
    sft = {"examples_per_step": 16, "learning_rate": 2e-4, "max_seq_length": 128}
    grpo = {"num_unique_prompts_rollout": 32, "max_train_steps": 20, "async_steps": 1}
    grpo |= {"max_prompt_token_length": 160, "response_length": 32}
    grpo |= {
        "learning_rate": 2e-5,
        "lr_scheduler_type": "constant",
        "advantage_normalization_type": "standard",
    }
    grpo |= {"eval_on_step_0": True, "local_eval_every": 5}
    with prefect_server() as wait_for_server:  # one for both runs
        rows = list(lessons(160, rng))
        wait_for_server()
        taught = SFTTrainer(
            options.model, train_dataset=rows, chat_template_name=template, **both, **sft
        ).train()
        run = GRPOTrainer(
            f"{taught.folder}/model",
            train_dataset=list(tasks(1024, GOODS, rng)),
            eval_dataset=list(tasks(options.held_out, HELD_OUT_GOODS, rng)),
            rollout=f"{Path(__file__).with_name('agent_rollouts.py')}:clerk",
            **both | grpo | options.settings,
        ).train()
    solved = run.query("SELECT step, avg(reward) AS solved FROM eval GROUP BY step ORDER BY step")
    print(
        json.dumps({"held_out_solved_by_step": dict(zip(solved.step, solved.solved.round(3), strict=True))})
    )


if __name__ == "__main__":
    main()
