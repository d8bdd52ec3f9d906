import pytest

import finetune
from finetune.common.errors import ConfigError
from finetune.config.compose import compose
from finetune.plan.targets import adapter_shape
from finetune.prepare.model_source import facts_of
from tests.support import tiny

pytestmark = pytest.mark.slow  # each family's miniature takes seconds to write

BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def shape(family, targets, **more):
    config = compose(None, {"model.name": "any", "lora.targets": targets} | more)
    return adapter_shape(config, facts_of(tiny(family), config.model))


@pytest.mark.parametrize(
    ("family", "targets", "linears", "experts"),
    [
        ("qwen3_moe", "all-linear", 4, []),
        ("qwen3_moe", "all-linear,experts", 4, BOTH),
        ("qwen3_moe", "q_proj,gate_proj,up_proj,down_proj", 1, BOTH),
        ("qwen3_moe", "gate_up_proj", 0, BOTH[:1]),
        ("mixtral", "w1,w2,w3", 0, BOTH),
        ("glm4_moe", "down_proj", 2, []),  # the dense block's and the shared expert's
        ("glm4_moe", "mlp.experts.down_proj", 0, BOTH[1:]),
    ],
)
def test_what_a_name_means(family, targets, linears, experts):
    found = shape(family, targets)
    assert (len(found.linears), list(found.experts)) == (linears, experts)


@pytest.mark.parametrize(
    ("family", "targets", "more", "said"),
    [
        ("qwen3_moe", "up_proj", {}, "one tensor"),
        ("qwen3_moe", "expert", {}, "Did you mean experts"),
        ("qwen3_moe", "experts", {"lora.dora": True}, "lora.dora"),
        ("qwen3_moe", "experts", {"lora.dropout": 0.1}, "lora.dropout"),
        ("llama", "experts", {}, "no routed experts"),
    ],
)
def test_what_cannot_be_adapted_is_refused(family, targets, more, said):
    with pytest.raises(ConfigError, match=said):
        shape(family, targets, **more)


@pytest.mark.parametrize("family", ["glm4_moe", "nemotron_h"])
def test_a_router_loss_that_the_model_lacks_is_refused(family):
    with pytest.raises(ConfigError, match="no load-balancing loss"):
        finetune.plan(overrides={"model.name": str(tiny(family)), "hardware": "1x4090", "train.router_loss": 0.1})
