"""What users may rely on, pinned in surface.txt. Run as a script, this writes that file again."""

import inspect
import json
from importlib import import_module

import pytest
import yaml
from support.paths import ROOT

import grpo_core
import grpo_flows
from grpo_core.config.recipes import shipped_recipes
from grpo_flows.api.keywords import CHOICES, RENAMED
from grpo_flows.cli.commands import app

PINNED = ROOT / "tests/surface.txt"


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    shown = (p.replace(annotation=p.empty) for p in parameters if p.name != "self")
    return f"{name}({', '.join(map(str, shown))})"


def surface():
    for name in (name for name in app if not name.startswith("-")):
        yield app[name].usage.replace("Usage: grpo", "command").removesuffix(" [--flag VALUE ...]")
        for flag in (
            app[name]
            .assemble_argument_collection(default_parameter=app.default_parameter)
            .filter_by(show=True)
        ):
            value = flag.parameter.metavar or "|".join(flag.get_choices() or ())
            yield f"command {name} {flag.name} {value}".strip()
    yield from (f"recipe {name}" for name in shipped_recipes())
    for section, settings in grpo_core.RunConfig().model_dump(mode="json").items():
        yield from (f"setting {section}.{name} = {json.dumps(value)}" for name, value in settings.items())

    for module in map(import_module, ("grpo_core", "grpo_core.envs", "grpo_flows")):
        yield from (f"python {module.__name__}.{name}" for name in module.__all__)
    classes = {f"grpo_flows.{name}": getattr(grpo_flows, name) for name in grpo_flows.__all__}
    for owner, kind in (classes | {"grpo_core.RunReader": grpo_core.RunReader}).items():
        for name, member in inspect.getmembers(kind, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                yield f"python {call(f'{owner}.{name}', member)}"
    yield from (f"python keyword {name}" for name in (*RENAMED, *CHOICES, "report_to"))
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        module, name = deployment["entrypoint"].split(":")
        flow = getattr(import_module(module), name)
        yield f"deployment {flow.name}/{deployment['name']} {call(f'{module}.{name}', flow.fn)}"


@pytest.mark.slow
def test_nothing_is_taken_from_users_or_promised_by_accident():
    pinned, present = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - present, "programs that use these would break"
    assert not present - pinned, "to support these for good, update the surface as CONTRIBUTING.md says"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(surface())))
