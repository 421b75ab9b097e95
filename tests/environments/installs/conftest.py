"""Real environments, broken as users break them. These tests download packages, though never torch."""

import pytest

from tools.environment import Environment, copy_package


@pytest.fixture
def clone(tmp_path):
    return copy_package(tmp_path / "a clone")  # with a space, which printed commands must quote


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path, without=["peft"])
