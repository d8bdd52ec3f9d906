"""With images, each family computes what stock transformers does with its own processor, one example at a time."""

import copy
from pathlib import Path

import pytest
import torch
from peft import get_peft_model

from finetune.guards.proof import own_code
from finetune.model.sampling.generation import Request
from finetune.model.sampling.sampler import Sampler
from finetune.model.save import write_side_files
from tests.reference import assert_same_gradients, gradients, stock
from tests.seeing import SEEING, keys_for, mixed_rows, seeing, stock_inputs, stock_loss, stock_processor
from tests.support import engine_for, warnings_of

pytestmark = pytest.mark.slow


def stock_twin(kind, context, engine):
    """Stock transformers and peft with the engine's adapter, and the processor as the run would save it."""
    job = context.job
    (folder := Path("saved")).mkdir()
    write_side_files(folder, engine.network.model, job.files, job.vocabulary, job.prompting, "fp32", False)
    model = stock(seeing(kind), seeing(kind))
    model = get_peft_model(model, copy.deepcopy(engine.network.model.peft_config["default"])).eval()
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, master in engine.masters():
        master.data.normal_(std=0.05, generator=torch.Generator().manual_seed(len(name)))
        parameters[name].data.copy_(master)
    return model, parameters, stock_processor(folder, kind)


@pytest.mark.parametrize("kind", SEEING)
def test_a_family_trains_and_answers_as_stock_transformers_does(kind):
    context, engine = engine_for(keys_for(kind, train__kernels="fused", train__recompute=1))
    network = engine.network
    assert network.execution == context.plan.execution and not warnings_of(context), "a fast path fell back"
    assert network.execution.attention != "model"
    model, parameters, processor = stock_twin(kind, context, engine)
    rows, examples = mixed_rows(), list(context.examples)
    losses, counts = zip(*(stock_loss(model, processor, row) for row in rows), strict=True)
    (sum(losses) / sum(counts)).backward()
    assert abs(losses[0] / losses[1] - 1) > 5e-4, "this model ignores its images"

    (pack,) = engine.local_packs(examples)
    assert len(pack.media) == sum(len(example.media) for example in examples) - 1, "the shared image is there once"
    for execution in (network.execution, network.execution.replace(attention="sdpa"), own_code(network.execution)):
        network.configure(execution)
        result, found = gradients(context, engine, examples)
        assert result.loss == pytest.approx(sum(losses).item() / sum(counts), rel=1e-4)
        assert_same_gradients(found, {name: parameter.grad for name, parameter in parameters.items()})

    # Prompts are read a few tokens at a time, so that passes end inside images.
    network.configure(context.plan.execution.replace(pack_tokens=7, cache_bytes=2**30))
    requests = [Request.for_answer(example, 4) for example in examples]
    sampler = Sampler(network, ())
    for uses_pages in dict.fromkeys((sampler.uses_pages, False)):
        sampler.uses_pages = uses_pages
        network.configure(network.execution.replace(pack_tokens=7 if uses_pages else 2048))
        for row, request, found in zip(rows, requests, sampler.sample(requests), strict=True):
            inputs = stock_inputs(processor, row["messages"][:-1], row.get("images"), generation=True)
            assert inputs["input_ids"][0].tolist() == request.prompt
            options = {"do_sample": False, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
            expected = model.generate(**inputs, max_new_tokens=4, **options)
            assert found.ids == expected.sequences[0, -4:].tolist()
            wanted = torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist()
            assert found.log_probs == pytest.approx(wanted, abs=1e-3)
