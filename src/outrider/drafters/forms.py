"""A drafter's text form, `name:ARGUMENT(option=value,...)`, and the types of its options."""

import inspect
import os
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from outrider.errors import OutriderError

_FORM = re.compile(r"(?P<name>[\w-]+)(?::(?P<argument>.*?))?(?:\((?P<options>[^()]*=[^()]*|)\))?")
_TRUTH = {"true": True, "false": False}


class Form(NamedTuple):
    name: str
    argument: str | None
    options: Mapping[str, object]

    @classmethod
    def parse(cls, text: str) -> "Form | None":
        if (found := _FORM.fullmatch(text)) is None:
            return None
        items = [item for item in (found["options"] or "").split(",") if item.strip()]
        pairs = (item.partition("=") for item in items)
        options = {name.strip(): value.strip() for name, _, value in pairs}
        if len(options) < len(items):
            raise OutriderError(f"{text} sets an option twice. Keep one.")
        return cls(found["name"], found["argument"] and found["argument"].strip(), options)

    def __str__(self) -> str:
        listed = ",".join(f"{name}={_written(value)}" for name, value in self.options.items())
        argument = "" if self.argument is None else f":{self.argument}"
        return self.name + argument + (f"({listed})" if listed else "")


class HasTextForm:
    """The part of `Drafter` with which it is named in a list of drafters.

    The text form comes from `__init__`. A parameter without a default is the argument, and the
    others are options. Keep each in an attribute of the same name.
    """

    name = ""  # in metrics and messages; a subclass that sets none gets its own name

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @classmethod
    def from_form(cls, form: Form) -> Self:
        argument, options = parameters_of(cls)
        if bool(form.argument) != bool(argument) or form.argument == "":
            problem = "needs a hub name or a folder" if argument else "takes no argument"
            raise OutriderError(f"{cls.name} {problem}. Write {cls.usage()}.")
        return cls(*[form.argument] if argument else [], **typed(form, options))

    @classmethod
    def usage(cls) -> str:
        argument, options = parameters_of(cls)
        defaults = {name: "" if p.default is None else p.default for name, p in options.items()}
        return str(Form(cls.name, argument and "PATH", defaults))

    def __str__(self) -> str:
        argument, options = parameters_of(type(self))
        values = {name: getattr(self, name, option.default) for name, option in options.items()}
        changed = {name: value for name, value in values.items() if value != options[name].default}
        return str(Form(type(self).name, getattr(self, argument or "", None), changed))


def split_list(text: str) -> list[str]:
    """Split at the commas that stand outside parentheses."""
    return [item.strip() for item in re.split(r",(?![^()]*\))", text)]


def parameters_of(make: Callable[..., object]) -> tuple[str | None, dict[str, inspect.Parameter]]:
    """Return the name of the parameter that has no default, if any, and those that have one."""
    named = [
        parameter
        for parameter in inspect.signature(make, eval_str=True).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    argument = next((p.name for p in named if p.default is p.empty), None)
    return argument, {p.name: p for p in named if p.default is not p.empty}


def typed(form: Form, parameters: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    """Give each option of a parsed form the type that its parameter declares."""
    values = {}
    for name, text in form.options.items():
        if name not in parameters:
            known = f"It has: {', '.join(parameters)}." if parameters else "It has none."
            raise OutriderError(f"{form.name} has no option {name!r}. {known}")
        parameter = parameters[name]
        declared = parameter.annotation is not parameter.empty
        kind = parameter.annotation if declared else type(parameter.default)
        values[name] = _read(f"{form.name}'s {name}", str(text), kind)
    return values


def _read(label: str, text: str, kind: Any) -> object:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kind = typing.get_args(kind)[0]
    if typing.get_origin(kind) in (Sequence, tuple):
        return tuple(_read(label, item, typing.get_args(kind)[0]) for item in text.split("+"))
    try:
        return (
            _TRUTH[text.lower()] if kind is bool else kind(text) if kind in (int, float) else text
        )
    except (KeyError, ValueError) as error:
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise OutriderError(f"{label} must be {wanted}, not {text!r}.") from error


def _written(value: object) -> str:
    if isinstance(value, tuple | list):
        return "+".join(map(_written, value))
    if isinstance(value, bool):
        return str(value).lower()
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
