"""Recipe files, as people really save them."""

import fsspec
import pytest

from grpo_core.common.errors import InputError
from grpo_core.config.loading import load_config
from grpo_core.config.naming import run_name
from grpo_core.config.recipes import FILE_SETTINGS, MAX_BYTES, MIXERS, shipped_recipes
from grpo_core.config.settings import all_settings

CLEAN = """\
# Café prompts
dataset_mixer_list: [org/data, 1.0]
stop_strings: ["Q: "]
optimizer:
  learning_rate: 1e-6
filters:
  active_sampling: true
"""
FLAGS = ["--dataset_mixer_list", "org/data", "1.0", "--stop_strings", "Q: "]
FLAGS += ["--learning_rate", "1e-6", "--active_sampling"]


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "recipe.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(str(path), flags)

    return load


VARIANTS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "key case": CLEAN.replace("optimizer", "Optimizer").replace("learning_rate", "Learning-Rate"),
    "flags as keys": CLEAN.replace("learning_rate", "--learning_rate"),
    "flat": CLEAN.replace("optimizer:\n  ", "").replace("filters:\n  ", ""),
    "another section": CLEAN.replace("filters:\n", ""),
    "empty section": CLEAN + "loss:\n",
    "quoted": CLEAN.replace("1e-6", "'1e-6'").replace("true", '"YES"'),
    "lists as text": CLEAN.replace("[org/data, 1.0]", "org/data 1.0").replace('["Q: "]', '"Q: "'),
    "harmless repeat": CLEAN + "learning_rate: 1e-6\n",
    "document marks": f"---\n{CLEAN}---\n",
    "merge": CLEAN.replace("  learning_rate", "  <<: {learning_rate: 5, num_epochs: 1}\n  learning_rate"),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_variant_reads_like_the_flags(load, content):
    assert load(content) == load_config(flags=FLAGS)


def test_the_setting_decides_the_type_not_yaml(load):
    config = load(
        "run_name: 2026-01-02\nmodel_revision: 0123e45\nseed: 010\nstop_strings: [no, 1.10, 'none']\n"
        "total_episodes: 1e6\npack_length: ~\ntemplate_kwargs: {think: False, n: 2, text: '2'}"
    )
    assert (run_name(config), config.model.model_revision, config.run.seed) == ("2026-01-02", "0123e45", 10)
    assert config.sampling.stop_strings == ["no", "1.10", "none"]
    assert load("stop_strings: [None]").sampling.stop_strings == ["None"]
    assert config.run.total_episodes == 1_000_000
    assert config.data.template_kwargs == {"think": False, "n": 2, "text": "2"}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 12))
REFUSED = {
    "empty": ("# nothing\n", "holds no settings"),
    "typo": ("seed: 1\nbetta: 0\n", "line 2: --betta: unknown flag; did you mean --beta?"),
    "bad value": ("loss:\n  beta: 0,1\n", "line 2: --beta: should be a valid number (got '0,1')"),
    "no value": ("seed:\n", "line 1: --seed: needs a value"),
    "no value for a switch": ("active_sampling:\n", "line 1: --active_sampling: needs a value"),
    "twice": ("beta: 0\nloss:\n  Beta: 1\n", "line 3: --Beta: is already given another value"),
    "twice inside": ("template_kwargs:\n  a: 1\n  a: 2\n", "line 3: a is given twice"),
    "unknown section": ("optimiser:\n  learning_rate: 1\n", "--optimiser: unknown section; did you mean"),
    "section with a value": ("loss: cispo\n", "line 1: --loss: is a section"),
    "tabs and spaces": ("loss:\n  beta: 0\n\talpha: 0\n", "line 3: not valid YAML: found character '\\t'"),
    "from a web page": (f"```yaml\n{CLEAN}```\n", "line 1: not valid YAML: found character '`'"),
    "no-break space": ("seed: 1\nbeta:\xa00\nalpha: 0\n", "from line 2"),
    "a list": ("- seed\n", "line 1: expected lines of `name: value`"),
    "no space": ("seed:1\n", "line 1: expected lines of `name: value`"),
    "unclosed": ("seed: 1\nstop_strings: [a\nbeta: 0\n", "from line 2"),
    "two documents": ("seed: 1\n---\nseed: 2\n", "line 3: a second YAML document"),
    "windows-1252": ("seed: 1\n# café\n".encode("cp1252"), "line 2: not plain UTF-8"),
    "binary": ("seed: 1\n\x01", "line 2: not plain UTF-8 text (special characters"),
    "curly quotes": ("stop_strings: [\u201cEND\u201d]\n", "line 1: curly quotes"),
    "python tag": ("seed: !!python/name:os.getcwd ''\n", "line 1: the YAML tag"),
    "large": ("#" * (MAX_BYTES + 1), "too large"),
    "deep": ("seed: " + "[" * 20 + "]" * 20, "nested more than 16 deep"),
    "very deep": ("seed: " + "[" * 50_000, "nested more than 16 deep"),
    "endless alias": ("seed: &a [*a]\n", "nested more than 16 deep"),
    "alias bomb": (ALIAS_BOMB, "with its aliases written out"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_recipe_names_the_file_and_the_cause(load, content, message):
    with pytest.raises(InputError, match=r"recipe\.yaml") as caught:
        load(content)
    assert message in str(caught.value)


def test_mistakes_in_the_recipe_and_the_flags_come_together(load):
    with pytest.raises(InputError, match=r"(?s)3 mistakes.*--betta.*--seed.*--alpha"):
        load("betta: 0\nseed: x\n", "--alpha", "2")


def test_a_recipe_that_cannot_be_opened(tmp_path):
    with pytest.raises(InputError, match=r"no recipe file .*missing\.yaml"):
        load_config(str(tmp_path / "missing.yaml"))
    with pytest.raises(InputError, match=r"Cannot read the recipe .*directory"):
        load_config(str(tmp_path))
    with pytest.raises(InputError, match="Cannot read the recipe nosuchfs://"):
        load_config("nosuchfs://recipe.yaml")


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_files_beside_the_recipe_are_found_from_anywhere(tmp_path, protocol):
    folder = f"{protocol}{tmp_path}"
    files = dict.fromkeys(["data/rows.jsonl", "chat.jinja", "system.txt", "reward.py", "1.0"], "x")
    files["recipe.yaml"] = """
        dataset_mixer_list: [data/rows.jsonl, 1.0, org/on-the-hub, 8]
        dataset_mixer_eval_list: [data/*.jsonl, 1.0]
        chat_template_name: ./chat.jinja
        system_prompt_override_file: system.txt
        reward_functions: [reward.py, "reward.py:brevity", "package.module:reward"]
    """
    for name, text in files.items():
        with fsspec.open(f"{folder}/{name}", "w") as file:
            file.write(text)
    leaves = load_config(f"{folder}/recipe.yaml").flat()
    assert leaves["dataset_mixer_list"] == [f"{folder}/data/rows.jsonl", "1.0", "org/on-the-hub", "8"]
    assert leaves["dataset_mixer_eval_list"] == [f"{folder}/data/*.jsonl", "1.0"]
    assert leaves["chat_template_name"] == f"{folder}/chat.jinja"
    assert leaves["system_prompt_override_file"] == f"{folder}/system.txt"
    rewards = [f"{folder}/reward.py", f"{folder}/reward.py:brevity", "package.module:reward"]
    assert leaves["reward_functions"] == rewards

    from_a_flag = load_config(f"{folder}/recipe.yaml", ["--system_prompt_override_file", "system.txt"])
    assert from_a_flag.data.system_prompt_override_file == "system.txt"


def test_the_settings_that_name_files_exist():
    assert all_settings().keys() >= {*MIXERS, *FILE_SETTINGS}


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_loads_by_name(name):
    assert load_config(name) != load_config()
    with pytest.raises(InputError, match=f"Did you mean {name}"):
        load_config(f"{name}.yml")
