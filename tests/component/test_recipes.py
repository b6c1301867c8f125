"""The plans under containers/, for stock servers."""

import pytest

from heldout import shipped
from heldout.config import planfile


@pytest.mark.parametrize("server", ["llama.cpp", "vllm"])
def test_a_recipe_is_a_valid_plan_that_admits_only_inference(server):
    plan = planfile.read(shipped.CONTAINERS / server / "plan.toml")
    assert plan.model.admitted() == ["POST /v1/chat/completions"]
    assert plan.builtin_settings()
