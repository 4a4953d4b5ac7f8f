"""What release 0.1 offered keeps working. interface.txt was written from that release."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
import typer

from outrider import Engine
from outrider.cli import app
from outrider.server.app import Settings, make_app
from outrider.server.models import Models

LINES = Path(__file__).with_name("interface.txt").read_text().splitlines()
ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/models", "/health", "/metrics", "/"]


def test_every_name_is_there_and_takes_its_arguments():
    for line in (line for line in LINES if line.startswith("outrider")):
        module, name, member, listed = re.fullmatch(
            r"(.+):(\w+)\.?(\w*)(?:\((.*)\))?", line
        ).groups()
        found = getattr(importlib.import_module(module), name)
        if member:
            is_field = dataclasses.is_dataclass(found) and member in found.__dataclass_fields__
            assert is_field or hasattr(found, member), line
            found = getattr(found, member, None)
        if listed is not None:
            assert_takes(inspect.signature(found), listed, line)


def assert_takes(signature, listed, line):
    positional, _, keywords = (re.findall(r"\w+=?", part) for part in listed.partition("*"))
    names = [name.rstrip("=") for name in positional]
    assert list(signature.parameters)[: len(names)] == names, line
    signature.bind(*names, **{name.rstrip("="): None for name in keywords})
    signature.bind(
        *(name for name in positional if "=" not in name),
        **{name: None for name in keywords if "=" not in name},
    )


@pytest.mark.parametrize(
    "line",
    [line for line in LINES if not line.startswith("outrider")],
    ids=lambda line: line.split()[0],
)
def test_every_command_takes_its_flags(line):
    name, *flags = line.split()
    command = typer.main.get_command(app).commands[name]
    assert set(flags) <= {flag for parameter in command.params for flag in parameter.opts}


def test_every_route_is_served(target):
    from fastapi.testclient import TestClient

    client = TestClient(make_app(Models.of(Engine(target), ["m"]), Settings(1)))
    assert [route for route in ROUTES if client.get(route).status_code == 404] == []
