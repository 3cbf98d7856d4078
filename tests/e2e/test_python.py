"""Training from a notebook in a real kernel, and from a script."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from support.kernel import kernel
from support.paths import ROOT

from grpo_core.analysis.status import run_status
from grpo_flows import TrainedRun

pytestmark = pytest.mark.slow

STEPS = 24
SETUP = """
from grpo_flows import GRPOTrainer

rows = [{"prompt": f"say {i}", "answer": "7"} for i in range(40)]
SHOWN = {"7", "8", "9"}

def correct(completions, answer, **kwargs):
    return [float(truth in SHOWN and truth in text) for text, truth in zip(completions, answer)]

def make_length_reward(limit):
    return lambda completion_ids, **kwargs: [float(len(ids) <= limit) for ids in completion_ids]
"""
TRAINER = """
def trainer(**more):
    settings = dict(num_generations=8, num_unique_prompts_rollout=4, max_completion_length=4,
                    max_steps={steps}, learning_rate=3e-4, async_steps=0, device="cpu", num_reward_workers=1,
                    filter_zero_std_samples=False)  # or the run would finish once every answer is right
    return GRPOTrainer(model={model!r}, train_dataset=rows, reward_funcs=[correct, make_length_reward(3)],
                       reward_weights=[1, 0.2], **settings | more)
"""
ASKING = """
model, tokenizer = run.load()
ids = tokenizer.apply_chat_template([{"role": "user", "content": "say 3"}], return_tensors="pt")
tokenizer.decode(model.generate(**ids, max_new_tokens=4)[0, ids["input_ids"].shape[1] :])
"""
NAME = """
from grpo_core.config.naming import run_name
with trainer()._configured() as (config, _):
    print(run_name(config))
"""


def steps_shown(output):
    return [int(re.search(r'value="(\d+)"', page)[1]) for page in output.html("progress")]


def test_a_run_has_the_same_name_in_another_kernel_and_cell(tmp_path):
    names = []
    for before in ("pass", "import json, re\nother = [object() for _ in range(99)]"):
        with kernel(tmp_path) as notebook:
            for cell in (
                *before.splitlines(),
                f"{before}\n{SETUP}",
                TRAINER.format(model="a/b", steps=STEPS),
            ):
                notebook.run(cell)
            names.append(notebook.run(NAME).text)
    assert names[0] == names[1] and names[0].startswith("grpo__42__")


SHOWING = """
import logging, os, sys
from grpo_core.store.folder import RunFolder

folder, logger = RunFolder("run"), logging.getLogger("grpo")
logging.basicConfig()
with session._quiet(folder) as screens:
    with session._shown_by(notebook.NotebookDisplay(folder.stored_config(), *screens), str.upper):
        print("noise"), os.write(2, b"noise\\n"), logging.warning("noise")
        logger.info("ours")
        for done in range(4):
            logger.info("", extra={"progress": (done, 3, "<b>")})
notebook.show_report(os.path.dirname(TrainedRun("run").report()))
"""


def test_a_cell_shows_our_messages_a_bar_a_curve_and_the_report(tmp_path, browser):
    shutil.copytree(ROOT / "tests/format_2/run", tmp_path / "run")
    with kernel(tmp_path) as notebook:
        notebook.run("from grpo_flows import GRPOTrainer, TrainedRun")
        notebook.run("from grpo_flows.api import notebook, session")
        output = notebook.run(SHOWING)
        steps = notebook.run("print(TrainedRun('run').metrics.index.tolist())")
        mistake = notebook.run("GRPOTrainer('a/b').train()", may_fail=True)
    assert output.text == "OURS\n" and (tmp_path / "run/train.log").read_text().count("noise") == 3
    assert steps.text == "[0, 1, 2, 3]\n"
    assert mistake.traceback == ["InputError: The settings have a mistake:\n  train_dataset: is required"]
    assert (steps_shown(output)[0], steps_shown(output)[-1]) == (0, 3)

    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.set_content(output.html("progress")[-1] + output.html("iframe")[0])
    page.frame_locator("iframe").locator("canvas").first.wait_for(state="attached")
    assert page.evaluate("document.querySelector('img').naturalWidth") > 0
    assert "step 3/3 <b>" in page.inner_text("body") and not errors


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_notebook_learns_is_interrupted_and_resumes(tmp_path, model_folder):
    cells = SETUP, TRAINER.format(model=model_folder("llama"), steps=STEPS)
    with kernel(tmp_path) as notebook:
        for cell in cells:
            notebook.run(cell)
        first = notebook.run("trainer().train()", lambda output: any(steps_shown(output)), may_fail=True)
        (folder,) = (tmp_path / "output").iterdir()
        stored = {path: path.read_bytes() for path in folder.glob("rollouts/*")}
        left_running = notebook.children()

        stop = f"lambda step, metrics: print('saw', step, 'lr' in metrics) or step == {STEPS - 4}"
        second = notebook.run(f"run = trainer(callbacks=[{stop}]).train()\nmodel, tokenizer = run.load()")

    with kernel(tmp_path) as notebook:
        for cell in ("import json", *cells):
            notebook.run(cell)
        third, fourth = notebook.run("trainer().train()"), notebook.run("run = trainer().train()")
        answer = notebook.run(ASKING)
        notebook.run("run.metrics, run.query('FROM rollouts'), run.report()")

    assert first.traceback == [f"KeyboardInterrupt: Interrupted. The same call resumes {folder}"]
    assert "train_dataset: 40 prompt(s)" in first.text and 0 < len(stored) < STEPS - 4
    assert all("resource_tracker" in command for command in left_running)
    assert f"saw {STEPS - 4} True" in second.text and f"saw {STEPS - 3}" not in second.text
    assert (folder / f"exports/{STEPS - 3:06d}/config.json").exists()
    assert (steps_shown(third)[0], steps_shown(third)[-1]) == (STEPS - 3, STEPS)
    assert "already finished" in fourth.text and "7" in answer.displays[-1]["text/plain"]
    for output in (first, second, third):
        assert not re.search("Changed|Traceback|Task run|Flow run|pid=|Started a local Ray", output.text)
    assert [*(tmp_path / "output").iterdir()] == [folder]
    assert all(path.read_bytes() == content for path, content in stored.items())
    run = TrainedRun(folder)
    correct = run.metrics["objective/correct_reward"]
    assert correct[0] < 0.4 and correct[-5:].mean() > 0.8, correct
    assert run.query("SELECT count(*) n FROM rollouts WHERE step < ?", [STEPS]).n[0] == STEPS * 32
    assert "<img" in third.html("progress")[-1] and folder.name in third.html("iframe")[0]


AGENT = """
import os
from grpo_flows import GRPOTrainer

def make_rollout(easy_once):
    async def rollout(row, client):
        question = {{"role": "user", "content": row["task"]}}
        reply = await client.chat.completions.create(model="any", messages=[question])
        is_odd = sum(reply.choices[0].message.content.encode()) % 2
        return float(is_odd or os.path.exists(easy_once))

    return rollout

def trainer():
    rows = [{{"task": f"say {{i}}"}} for i in range(12)]
    return GRPOTrainer({model!r}, train_dataset=rows[2:], eval_dataset=rows[:2], run_name="run", max_steps=20,
                       rollout=make_rollout(os.path.abspath("output/run/rollouts/000001.parquet")),
                       max_completion_length=4, max_prompt_length=64, num_unique_prompts_rollout=2,
                       async_steps=1, max_resample_factor=3, temperature=2, device="cpu")
"""


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_notebook_trains_a_closure_as_an_agent_and_finishes_once_it_is_solved(tmp_path, model_folder):
    with kernel(tmp_path) as notebook:
        notebook.run(AGENT.format(model=model_folder("llama")))
        first, second = notebook.run("trainer().train()"), notebook.run("trainer().train()")

    run = TrainedRun(tmp_path / "output/run")
    status = run_status(run.folder)
    assert status.state == "finished" and 2 <= status.step < 6 and status.checkpoints == [status.step]
    assert f"{status.reason} The run finishes after {status.step} of its 20 steps." in first.text
    assert f"already finished its {status.step} steps" in second.text
    assert run.query("SELECT DISTINCT step FROM eval").step.tolist() == [status.step]
    assert run.metrics["optim/grad_norm"].gt(0).sum() == status.step
    assert not re.search("Traceback|Failed", (tmp_path / "output/run/train.log").read_text())


SCRIPT = """
import json, sys
import pandas
from datasets import Dataset
from grpo_flows import DPOTrainer, SFTTrainer, TrainedRun
from grpo_flows.supervised import dpo

rows = [{"prompt": f"say {i}", "completion": "7"} for i in range(24)]
settings = dict(examples_per_step=4, learning_rate=1e-3, device="cpu")
seen = []
sft = SFTTrainer(sys.argv[1], train_dataset=pandas.DataFrame(rows[4:]), eval_dataset=rows[:4], eval_steps=2,
                 callbacks=lambda step, metrics: seen.append("eval/loss" in metrics), **settings).train()

def failing(step, metrics):
    print("at step", step)
    raise ZeroDivisionError

pairs = Dataset.from_list([{"prompt": row["prompt"], "chosen": "8", "rejected": "7"} for row in rows])
try:
    DPOTrainer(f"{sft.folder}/model", train_dataset=pairs, beta=0.5, run_name="dpo", callbacks=[failing],
               **settings).train()
except ZeroDivisionError:
    from grpo_core.store.folder import RunFolder

    dpo(config=RunFolder("output/dpo").config_to_resume())
losses = [run.metrics["loss/total_avg"].dropna().tolist() for run in (sft, TrainedRun("output/dpo"))]
print(json.dumps([seen, *losses]))
"""


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_script_chains_sft_and_dpo_and_a_plain_flow_gets_our_server(tmp_path, model_folder):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", model_folder("llama")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    printed, result = done.stdout.splitlines()
    seen, sft, dpo = json.loads(result)
    assert printed == "at step 0" and seen == [False, True, False, True, True]
    assert sft[-1] < sft[0] / 2 and len(dpo) == 6 and dpo[-1] < dpo[0]
    assert done.stderr.count("Watch the run at") == 3 and "temporary server" not in done.stderr
