"""FP8 and MXFP4 checkpoints train as the weights that transformers itself dequantizes from them."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import finetune
from finetune.common.files import read_json
from finetune.model.weights import dense
from finetune.model.weights.shards import Checkpoint
from tests.reference import stock
from tests.support import assert_same_curve, in_fp8, in_mxfp4, steps_of, tiny
from tests.trained import train


def dequantized_by_transformers(folder):
    import transformers

    config = read_json(folder / "config.json")
    is_mxfp4 = config["quantization_config"]["quant_method"] == "mxfp4"
    asked = (transformers.Mxfp4Config if is_mxfp4 else transformers.FineGrainedFP8Config)(dequantize=True)
    own_class = getattr(transformers, config["architectures"][0])
    model = own_class.from_pretrained(folder, quantization_config=asked, dtype=torch.float32)
    del config["quantization_config"]
    plain = own_class(model.config.from_dict(config))
    plain.load_state_dict(model.state_dict())
    shutil.copytree(folder, "dense")
    plain.save_pretrained("dense")
    return Path("dense")


@pytest.mark.parametrize(
    ("family", "block", "method"),
    [("gpt_oss", None, "qlora"), ("gpt_oss", None, "full"), ("mistral3", None, "lora"), ("qwen3_moe", 32, "qlora")],
)
def test_a_quantized_checkpoint_trains_and_merges_as_its_dense_weights(family, block, method, inline):
    base = in_mxfp4(tiny(family)) if family == "gpt_oss" else in_fp8(tiny(family), block)
    keys = {
        "method": method,
        "train__max_steps": 2,
    }
    keys |= {"lora__targets": "all,experts"} if method == "qlora" else {}
    plain, run = dequantized_by_transformers(base), train(model__name=base, **keys)
    assert_same_curve(steps_of(run.metrics), steps_of(train(model__name=plain, output="other", **keys).metrics))
    merged = finetune.export(run, format="merged", to="merged")
    assert merged.difference < 0.02 and set(Checkpoint(merged.path)) == set(Checkpoint(tiny(family)))
    assert "quantization_config" not in read_json(merged.path / "config.json") and stock(plain, merged.path)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from(["tensor", "rows", "blocks"]), st.sampled_from([(), (3,)]))
def test_each_fp8_value_gets_its_own_scale(rows, columns, scaled_by, experts):
    weight = torch.randn(*experts, rows, columns).to(torch.float8_e4m3fn)
    height, width = {"tensor": (rows, columns), "rows": (1, columns), "blocks": (4, 2)}[scaled_by]
    scales = torch.rand(*experts, -(-rows // height), -(-columns // width))
    expected = weight.float() * scales[..., torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
    stored = scales.view(experts) if scaled_by == "tensor" else scales
    assert torch.equal(dense._from_fp8(weight, stored, [4, 2] if scaled_by == "blocks" else None), expected)


@pytest.mark.slow
def test_an_fp8_tensor_without_its_scale_is_refused(inline):
    base = Path(shutil.copytree(in_fp8(tiny("llama")), "base"))
    tensors = load_file(base / "model.safetensors")
    del tensors["model.layers.0.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, base / "model.safetensors")
    with pytest.raises(finetune.FinetuneError, match="no scale for its FP8 tensor model.layers.0.mlp.up_proj"):
        train(model__name=base)
