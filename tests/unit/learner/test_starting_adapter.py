"""An adapter that PEFT saved, as the model to start from."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from support import adapting, architectures, tiny
from support.adapting import SAMPLES, ours, peft_gradient, theirs
from support.learning import gradient, relative_error
from support.running import write_recipe

from grpo_core import InputError
from grpo_core.config.loading import load_config
from grpo_core.learner.lora_export import export_adapter
from grpo_core.learner.state import TrainState
from grpo_core.models.shape import shape_at_hand
from grpo_core.planning.hardware import Hardware
from grpo_core.planning.plan import plan
from grpo_core.run.claim import record_run
from grpo_core.run.setup import check_run

pytestmark = pytest.mark.slow

CLOSE = {"atol": 1e-4, "rtol": 0}
LORA = {"r": 3, "lora_alpha": 5, "target_modules": ["k_proj", "up_proj"], "task_type": "CAUSAL_LM"}


@pytest.fixture
def save_adapter(model_folder, tmp_path):
    def save(**options):
        base = architectures.load(model_folder("qwen2-tied"))
        model = get_peft_model(base, LoraConfig(**LORA | options, init_lora_weights=False))
        model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        return tmp_path / "adapter", model

    return save


def test_training_goes_on_from_the_adapter_which_is_also_the_reference(save_adapter, one_rank, tmp_path):
    adapter, start = save_adapter()
    torch.testing.assert_close(
        ours(adapting.learner(adapter, tmp_path / "0", 0).state), theirs(start), **CLOSE
    )

    learner = adapting.learner(adapter, tmp_path / "run")

    learner.checkpoint(2)
    learner.export(2, "model", ())
    export_adapter(learner._folder, 2, "adapter")
    base = architectures.load(learner.state.source.base.name)
    model = PeftModel.from_pretrained(base, tmp_path / "run/adapter", is_trainable=True)
    for other in (model, tmp_path / "run/model"):
        torch.testing.assert_close(theirs(other), ours(learner.state), **CLOSE)
    got, metrics = gradient(learner.state, SAMPLES)
    assert relative_error(got, peft_gradient(model, learner.state.config, reference=start)) < 1e-4
    assert metrics["objective/kl2_avg"] > 0


def test_a_run_takes_the_adapters_settings_and_its_export_names_the_base(save_adapter, one_rank, tmp_path):
    adapter, start = save_adapter()
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = f"own {tiny.TEMPLATE}"
    tokenizer.save_pretrained(adapter)
    recipe = write_recipe(tmp_path, str(adapter), use_peft=True)

    record_run(setup := check_run(load_config(recipe)))

    options, source = setup.config.optimizer, setup.inputs.source
    assert (options.lora_r, options.lora_alpha, options.lora_target_modules) == (3, 5, ["k_proj", "up_proj"])
    assert source.tokenizer().chat_template.startswith("own")
    assert shape_at_hand(setup.config.model) == setup.inputs.shape
    planned = plan(setup.config, setup.inputs.shape, Hardware(0))
    TrainState(setup.config, source, torch.device("cpu"), planned).save(setup.folder.checkpoints.url(1))
    export_adapter(setup.folder, 1, "adapter")
    exported = AutoPeftModelForCausalLM.from_pretrained(f"{setup.folder.url}/adapter")
    torch.testing.assert_close(theirs(exported), theirs(start), **CLOSE)
    with pytest.raises(InputError, match=r"--lora_r is 8, but the adapter .* has 3"):
        check_run(load_config(recipe, ["--lora_r", "8", "--run_name", "other"]))
    save_adapter()
    assert source.fingerprint() != setup.folder.require_record().model_fingerprint


@pytest.mark.parametrize(
    ("options", "named"),
    [({"use_rslora": True}, "use_rslora"), ({"layers_to_transform": [1]}, "lacks model.layers.0")],
)
def test_an_adapter_that_cannot_be_trained_further_can_still_be_merged(save_adapter, options, named):
    adapter, model = save_adapter(**options)

    _, source = adapting.opened(adapter, use_peft=False)

    torch.testing.assert_close(theirs(source.folder()), theirs(model), **CLOSE)
    with pytest.raises(InputError, match=named):
        adapting.opened(adapter)


@pytest.mark.parametrize(
    ("options", "changes", "named"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"modules_to_save": ["norm"]}, {}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, {}, "holds .*lora_embedding_A"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"r": 4}, "shapes"),
        ({}, {"base_model_name_or_path": None}, "needs base_model_name_or_path"),
        ({}, {"base_model_name_or_path": "/absent/base"}, "base that .* names cannot be opened: /absent"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_what_is_not_plain_lora_is_refused_by_name(save_adapter, options, changes, named):
    path = save_adapter(**options)[0] / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    for use_peft in (False, True):
        with pytest.raises(InputError, match=named):
            adapting.opened(path.parent, use_peft=use_peft)
