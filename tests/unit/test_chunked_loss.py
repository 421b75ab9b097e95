"""`chunk_loss` gives the model's own loss and gradients, or refuses the model."""

import copy
import inspect
import random

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from accelerate_kt import chunk_loss
from helpers.models import build, transformers_config
from helpers.training import assert_matches, batch, make_accelerator, make_optimizer, train_plain, train_prepared

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": 2}
CONFIGS = {
    "plain": lambda: transformers_config("qwen", 4),
    "divided": lambda: transformers.GraniteMoeConfig(**SIZES, logits_scaling=6.0, tie_word_embeddings=True),
    "scaled": lambda: transformers.CohereConfig(**SIZES, bos_token_id=1),
    "capped": lambda: transformers.Gemma2Config(**SIZES, final_logit_softcapping=2.0),
}


def model_of(name):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]()).train()


def loss_and_gradients(model, **inputs):
    (loss := model(**inputs).loss).backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("seed", range(12))
def test_matches_the_models_own(seed):
    pick, model = random.Random(seed).choice, model_of(list(CONFIGS)[seed % 4])
    labels = batch(seed).masked_fill(torch.rand(batch(seed).shape) < 0.3, -100)
    inputs = {"input_ids": batch(seed), "labels": labels}
    inputs |= pick([{}, {"num_items_in_batch": torch.tensor(77)}]) | pick([{}, {"shift_labels": labels.flip(1)}])
    chunked = chunk_loss(copy.deepcopy(model), tokens=pick([1, 5, 512]))
    torch.testing.assert_close(loss_and_gradients(chunked, **inputs), loss_and_gradients(model, **inputs))


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("head", [{"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_head_that_peft_trains(is_first, head):
    def with_peft(model):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | head, init_lora_weights=False))

    chunked = with_peft(chunk_loss(model_of("plain"), 5)) if is_first else chunk_loss(with_peft(model_of("plain")), 5)
    inputs = {"input_ids": batch(0), "labels": batch(0)}
    assert chunked(**inputs).logits is None
    expected = loss_and_gradients(with_peft(model_of("plain")), **inputs)
    torch.testing.assert_close(loss_and_gradients(chunked, **inputs), expected)


def test_a_batch_without_any_label_adds_nothing():
    labels, model = torch.full_like(batch(0), -100), chunk_loss(model_of("plain"))
    loss, grads = loss_and_gradients(model, input_ids=batch(0), labels=labels, num_items_in_batch=3)
    assert loss == 0
    assert not grads["lm_head.weight"].any()


def test_only_a_training_pass_with_labels_changes():
    model, plain, ids = chunk_loss(model_of("plain")), model_of("plain"), batch(0)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert list(model(ids, labels=ids, use_cache=False)) == ["loss"]
    assert model(ids, labels=ids, return_dict=False)[1] is None
    assert torch.equal(model(ids).logits, plain(ids).logits)
    assert torch.equal(model.eval()(ids, labels=ids).logits, plain.eval()(ids).logits)


def test_a_copy_has_its_own_weights():
    model = chunk_loss(model_of("plain"))
    loss_and_gradients(copy.deepcopy(model), input_ids=batch(0), labels=batch(0))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_no_logits_are_saved_for_the_backward_pass():
    config = transformers_config("qwen", 4)
    config.vocab_size, saved = 1001, []
    model = chunk_loss(transformers.AutoModelForCausalLM.from_config(config), 4).train()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        model(batch(0), labels=batch(0))
    assert {tuple(shape) for shape in saved if 1001 in shape} == {(config.hidden_size, 1001)}


def test_what_it_cannot_follow_is_refused():
    with pytest.raises(TypeError, match="lacks Transformers' causal language modeling loss"):
        chunk_loss(transformers.AutoModelForSequenceClassification.from_config(CONFIGS["plain"]()))
    with pytest.raises(ValueError, match="at least 1"):
        chunk_loss(model_of("plain"), 0)
    model = chunk_loss(model_of("plain"))
    model.lm_head.register_forward_hook(lambda _, args, logits: logits * 1.01)
    with pytest.raises(ValueError, match="changes its logits after the head"):
        model(batch(0), labels=batch(0))


def train(kind, mode):
    model = chunk_loss(build(kind, mode), 3)
    accelerator = make_accelerator()
    return train_prepared(accelerator, *accelerator.prepare(model, make_optimizer(model)))


@pytest.mark.sampled
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("kind", "mode"), [("qwen", "full"), ("granite", "full"), ("qwen", "lora")])
def test_training_matches_one_plain_process(ranks, size, kind, mode):
    assert_matches(ranks(size).run(train, kind, mode), train_plain(build(kind, mode)))
