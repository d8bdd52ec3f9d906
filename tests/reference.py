"""What plain transformers and peft compute, one sequence at a time, to hold our results against."""

import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils import parametrize

from finetune.common.files import read_json
from finetune.model.build import make_trainable
from finetune.model.weights.load import add_tokens, load_base
from finetune.train.rows import train_on
from tests.objectives.weighted_pairs import WeightedPairs


def plain_twin(context, engine):
    """A model of stock layers with eager attention, holding the engine's weights; and its trainable parameters."""
    job, plan = context.job, context.plan
    facts = plan.facts.replace(own_attention="eager")
    model, _ = load_base(job.files.folder, facts, plan.precision, torch.device("cpu"))
    for module in list(filter(parametrize.is_parametrized, model.modules())):  # peft cannot run quantized experts
        dense = {name: getattr(module, name) for name in module.parametrizations}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        module._parameters |= {name: torch.nn.Parameter(dense[name], False) for name in dense}
    add_tokens(model, job.vocabulary)
    model = make_trainable(model, job.config, plan.facts, plan.precision, list(job.vocabulary.trained_ids)).eval()
    for module in model.modules():
        module.training = type(module).__name__ == "Linear8bitLt"  # in eval mode it quantizes activations too
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, master in engine.masters():
        parameters[name].data.copy_(master)
    return model, parameters


def stock(base, folder):
    """`folder` in the class that the base's `architectures` names, with every key in its place."""
    from peft import PeftModel, get_peft_model_state_dict

    own_class = getattr(transformers, read_json(base / "config.json")["architectures"][0])
    is_adapter = (folder / "adapter_config.json").exists()
    options = {"dtype": torch.float32, "output_loading_info": True}
    model, report = own_class.from_pretrained(base if is_adapter else folder, **options)
    assert not (report["missing_keys"] or report["unexpected_keys"])
    if not is_adapter:
        assert read_json(folder / "config.json")["architectures"] == [own_class.__name__]
        return model
    vocabulary = read_json(folder / "finetune.json")["vocabulary"]
    if vocabulary["new_ids"]:
        model.resize_token_embeddings(vocabulary["size"])
    model, saved = PeftModel.from_pretrained(model, folder), load_file(folder / "adapter_model.safetensors")
    loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
    assert loaded.keys() == saved.keys() and all(torch.equal(loaded[name], saved[name]) for name in saved)
    return model


def own_loss(model, example):
    """The model's mean over the supervised tokens."""
    ids, labels = torch.tensor(example.ids)[None].long(), torch.tensor(example.labels)[None].long()
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def plain_sft(model, examples):
    """A step's loss. Its gradients are left in the model."""
    supervised = sum(example.supervised_tokens for example in examples)
    loss = sum(own_loss(model, example) * example.supervised_tokens for example in examples) / supervised
    loss.backward()
    return loss.item()


def plain_pairs(model, examples):
    """The same for `WeightedPairs`, and its margin."""
    rows = list(map(WeightedPairs(None, None).row, examples))
    weights = torch.tensor([row.weight for row in rows])
    means = torch.stack([torch.stack([own_loss(model, each) for each in row.sequences]) for row in rows])
    counts = torch.tensor([[each.supervised_tokens for each in row.sequences] for row in rows])
    margins = means[:, 1] - means[:, 0]
    loss = (-(weights * margins.sigmoid().log()).sum() + 0.01 * (means * counts).sum()) / weights.sum()
    loss.backward()
    return loss.item(), ((weights * margins).sum() / weights.sum()).item()


def gradients(context, engine, examples):
    """A step's result, and its gradients by name as the optimizer meets them."""
    seen = {}
    hook = engine.optimizer.register_step_pre_hook(
        lambda *_: seen.update({name: master.grad.clone() for name, master in engine.masters()})
    )
    result = train_on(engine, context.objective, examples, 0.0)
    hook.remove()
    return result, seen


def assert_same_gradients(found, expected, rel=1e-4):
    assert found.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= rel * max(gradient.norm(), largest / 100), name
