"""A typed function as a model sees it: a JSON schema, and a check of the arguments that it is sent."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import docstring_parser
from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from grpo_core.envs.interface import Schema


class _Untitled(GenerateJsonSchema):
    """A title only repeats the name, and would cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Signature:
    """The parameters of a function or class, less `self` if it `is_method`, and less those `given`."""

    def __init__(self, function: Callable, is_method: bool = False, given: Collection[str] = ()) -> None:
        self._doc = docstring_parser.parse(inspect.getdoc(function) or "")
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())[is_method:]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        named = [p for p in named if p.name not in given]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        # By alias, since pydantic keeps names such as `json` and `schema` for itself.
        fields: dict[str, Any] = {
            f"field_{p.name}": (
                Any if p.annotation is p.empty else p.annotation,
                Field(... if p.default is p.empty else p.default, alias=p.name),
            )
            for p in named
        }
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        config = ConfigDict(
            extra="allow" if takes_any else "forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True
        )
        self._model = create_model("Arguments", __config__=config, **fields)

    def schema(self, name: str) -> Schema:
        parameters = self._model.model_json_schema(schema_generator=_Untitled)
        for key in ("title", "additionalProperties"):
            parameters.pop(key, None)
        for described in self._doc.params:
            if described.arg_name in parameters["properties"] and described.description:
                parameters["properties"][described.arg_name]["description"] = described.description
        description = (self._doc.description or "").strip()
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def read(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments in the types of the parameters. A ValueError says what is wrong with them."""
        try:
            model = self._model.model_validate(dict(arguments))
        except ValidationError as error:
            problems = [
                f"there is no argument {detail['loc'][0]} (it takes {', '.join(self.names) or 'none'})"
                if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1
                else f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
                for detail in error.errors()[:5]
            ]
            raise ValueError("; ".join(problems)) from None
        return {name: getattr(model, f"field_{name}", value) for name, value in arguments.items()}
