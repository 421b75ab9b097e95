"""The scripts that people run, from a checkpoint on disk, with default arguments wherever a tiny model allows.

Nothing here switches KT on. That is left to the variables of the process in which a job runs.
"""

import contextlib
import dataclasses
import gc
import os
import random
import sys
from unittest import mock

import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

import accelerate_kt
from helpers.tokenizer import tiny_tokenizer
from helpers.training import gradients, whole

STEPS, BATCH, WIDTH, INNER, COMPLETION = 3, 4, 32, 128, 5
TRL = ("sft", "dpo", "kto", "grpo", "reward")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PROMPT = [[5, 9, 14, 7]]


@dataclasses.dataclass(frozen=True)
class Job:
    front: str  # loop, trainer, classifier, or one of TRL
    tuning: str = "lora"  # full, or a key of `_lora`
    precision: str = "fp32"
    accumulation: int = 1
    options: tuple = ()  # pairs, for the trainer's arguments
    multimodal: bool = False
    router_loss: bool = False
    reference: bool = False  # a reference model that the script loads itself

    @property
    def has_scores(self):
        return self.front in ("classifier", "reward")

    def __str__(self):
        flags = [name for name in ("multimodal", "router_loss", "reference") if getattr(self, name)]
        steps = [f"x{self.accumulation}"] * (self.accumulation > 1)
        return "-".join([self.front, self.tuning, self.precision, *steps, *flags, *dict(self.options)])


@dataclasses.dataclass
class Outcome:
    losses: list = dataclasses.field(default_factory=list)
    norms: list = dataclasses.field(default_factory=list)
    grads: dict = dataclasses.field(default_factory=dict)  # of the first step, after clipping
    start: dict = dataclasses.field(default_factory=dict)  # the trainable weights
    end: dict = dataclasses.field(default_factory=dict)
    evaluation: float = 0.0
    generated: torch.Tensor | None = None
    logits: torch.Tensor | None = None  # of the first token generated
    summary: accelerate_kt.ExpertSummary | None = None
    peak: int = 0  # bytes on the GPU

    @property
    def updates(self):
        return {name: self.end[name].float() - self.start[name].float() for name in self.start}


def write_checkpoint(folder, job, experts=4):
    """Save a tiny model in bf16. For 16-bit jobs a token takes four experts, so rounding cannot change the routing."""
    tokenizer = tiny_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "hidden_size": WIDTH, "moe_intermediate_size": INNER, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
    sizes |= {"num_experts": experts, "num_experts_per_tok": 2 if job.precision == "fp32" else 4}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "router_aux_loss_coef": 0.1}
    torch.manual_seed(0)
    if job.multimodal:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
        vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
        config = transformers.Qwen3VLMoeConfig(text_config=sizes | {"rope_parameters": rope}, vision_config=vision)
    else:
        labels = {"num_labels": 1 if job.front == "reward" else 2} if job.has_scores else {}
        config = transformers.Qwen3MoeConfig(**sizes, **labels, output_router_logits=job.router_loss)
    auto_class(job).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def auto_class(job):
    if job.multimodal:
        return transformers.AutoModelForImageTextToText
    return AutoModelForSequenceClassification if job.has_scores else AutoModelForCausalLM


def _lora(job):
    """Return the job's LoRA config, with random factors: PEFT's zero B would hide every fault in A's gradient."""
    if job.tuning == "full":
        return None
    usual = {"target_modules": ["q_proj", "v_proj"], "target_parameters": STACKS}
    targets = {
        "lora": usual,
        "all-linear": {"target_modules": "all-linear"},
        "modules_to_save": usual | {"modules_to_save": ["score" if job.has_scores else "lm_head", "embed_tokens"]},
        "tokens": usual | {"trainable_token_indices": [5, 6, 7]},
    }[job.tuning]
    task = "SEQ_CLS" if job.has_scores else "CAUSAL_LM"
    return LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, task_type=task, **targets)


def _load(job, base):
    """Load the job's model in fp32, since stock has no fp32 masters. Only LoRA in bf16 keeps the checkpoint's type."""
    dtype = {} if (job.tuning, job.precision) == ("lora", "bf16") else {"dtype": torch.float32}
    model = auto_class(job).from_pretrained(base, **dtype)
    return model if job.tuning == "full" else get_peft_model(model, _lora(job))


def _rows(job, count):
    generator, tokenizer = random.Random(0), tiny_tokenizer()

    def text(length):
        return "".join(generator.choices("abcdefghij", k=length))

    def row(index):
        if job.front in ("loop", "trainer", "classifier"):
            ids = tokenizer(text(8))["input_ids"]
            return {"input_ids": ids, "labels": index % 2 if job.has_scores else ids}
        answers = {"chosen": text(3 + index % 3), "rejected": text(4)}
        return {"prompt": text(3)} | {
            "sft": {"completion": answers["chosen"]},
            "kto": {"completion": answers["chosen"], "label": index % 2 == 0},
            "grpo": {},
        }.get(job.front, answers)

    return [row(index) for index in range(count)]


class _Recorder(TrainerCallback):
    def __init__(self, outcome):
        self.outcome = outcome

    def on_train_begin(self, args, state, control, model, **_):
        self.outcome.start = trainable_weights(model)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.outcome.grads = self.outcome.grads or gradients(model)

    def on_train_end(self, args, state, control, model, **_):
        self.outcome.end = trainable_weights(model)


def trainable_weights(model):
    return {name: whole(p) for name, p in model.named_parameters() if p.requires_grad}


def make_trainer(job, base, output, ranks=1, model=None):
    """Build the job's trainer. One process accumulates `ranks` times as long, to see the batches of so many ranks."""
    size = int(os.environ.get("WORLD_SIZE", "1"))
    arguments = {
        "output_dir": str(output),
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "gradient_accumulation_steps": job.accumulation * ranks // size,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-2,  # or Adam would turn the rounding noise of a near-zero gradient into a full step
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "use_cpu": not torch.cuda.is_available(),
    } | dict(job.options)
    rows = _rows(job, STEPS * BATCH * job.accumulation * ranks)
    if job.front not in TRL:
        arguments = transformers.TrainingArguments(**arguments)
        trainer = transformers.Trainer(_load(job, base), arguments, train_dataset=rows, eval_dataset=rows[: 2 * BATCH])
        if not _uses_kt():  # the mean over micro-batches, which are all of one size. Stock adds some terms up.
            trainer.model_accepts_loss_kwargs = False
        return trainer

    import datasets
    import trl

    datasets.disable_progress_bars()
    name = "Reward" if job.front == "reward" else job.front.upper()
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "peft_config": None if model else _lora(job)}
    parts["eval_dataset"] = datasets.Dataset.from_list(rows[: 2 * BATCH])
    if arguments.get("precompute_ref_log_probs"):  # TRL shares them between ranks in a file beside the dataset's
        for part in ("train_dataset", "eval_dataset"):
            with PartialState(cpu=arguments["use_cpu"]).main_process_first():
                if not os.path.exists(folder := f"{output}/{part}"):
                    parts[part].save_to_disk(folder)
            parts[part] = datasets.load_from_disk(folder)
    if job.front == "grpo":
        arguments |= {"num_generations": BATCH, "max_completion_length": COMPLETION}
        parts["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]
    if job.reference:
        parts["ref_model"] = auto_class(job).from_pretrained(base, dtype=torch.float32)
    if job.multimodal:
        parts["processing_class"] = tiny_tokenizer()
    is_one_batch = job.front == "kto" and ranks > 1  # whose KL term is taken over all ranks' micro-batches at once
    if is_one_batch:
        arguments |= {"gradient_accumulation_steps": job.accumulation, "router_aux_loss_coef": 0.0}
    trainer = getattr(trl, f"{name}Trainer")(model or base, args=getattr(trl, f"{name}Config")(**arguments), **parts)
    if is_one_batch:
        trainer._train_batch_size = trainer.args.per_device_train_batch_size = BATCH * ranks // size
    return trainer


def _uses_kt():
    return getattr(AcceleratorState(), "kt_config", None) is not None


@contextlib.contextmanager
def _scripted_sampling(rank):
    """Gives a row the same tokens on whichever rank generates it. Rank 0's rows end before the others' do."""
    sample, seen, grpo = transformers.GenerationMixin._sample, [], sys.modules.get("trl.trainer.grpo_trainer")

    def counting(*args, **kwargs):
        seen.clear()
        return sample(*args, **kwargs)

    def multinomial(probabilities, num_samples):
        assert probabilities.isfinite().all()
        seen.append(None)
        rows = torch.arange(len(probabilities)) + rank * len(probabilities)
        tokens = 4 + (rows * 7 + len(seen) * (rows + 3)) % 20
        return tokens.masked_fill((rows < BATCH) & (len(seen) > 2), 2)[:, None].to(probabilities.device)

    with (
        mock.patch.object(transformers.GenerationMixin, "_sample", counting),
        mock.patch("torch.multinomial", multinomial),
        # GRPO shuffles each rank's rows into micro-batches, and the router's loss depends on which rows share one.
        mock.patch.object(grpo, "shuffle_sequence_dict", lambda rows: rows) if grpo else contextlib.nullcontext(),
    ):
        yield


def train(trainer, outcome, resume=None):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(_Recorder(outcome))
    _lower_the_scale(trainer.accelerator)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    outcome.losses, outcome.norms = ([entry[key] for entry in steps] for key in ("loss", "grad_norm"))


def _run_trainer(job, base, output, ranks, resume, outcome):
    trainer = make_trainer(job, base, output, ranks)
    with _scripted_sampling(trainer.accelerator.process_index):
        train(trainer, outcome, resume)
    with _scripted_sampling(0):  # one process evaluates in batches of a rank's size
        outcome.evaluation = trainer.evaluate()["eval_loss"]
    trainer.save_model(f"{output}/final")
    return trainer.accelerator, trainer.model


def _run_loop(job, base, output, ranks, resume, outcome):
    size = int(os.environ.get("WORLD_SIZE", "1"))
    accumulation, precision = job.accumulation * ranks // size, job.precision.replace("fp32", "no")
    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=accumulation)
    _lower_the_scale(accelerator)
    model = _load(job, base)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2, eps=1e-2)
    ids = torch.tensor([row["input_ids"] for row in _rows(job, STEPS * BATCH * job.accumulation * ranks)])
    model, optimizer = accelerator.prepare(model, optimizer)
    if resume:
        accelerator.load_state(resume)
    model.train()
    outcome.start = trainable_weights(model)
    for step, batches in enumerate(ids.view(STEPS, accumulation, size, BATCH, -1).to(accelerator.device)):
        if resume and step < 2:
            continue
        losses = []
        for batch in batches[:, accelerator.process_index]:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(input_ids=batch, labels=batch).loss)
                losses.append(accelerator.reduce(loss.detach(), "mean").item())
                if accelerator.sync_gradients:
                    outcome.norms.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
                    outcome.grads = outcome.grads or gradients(model)
                optimizer.step()
                optimizer.zero_grad()
        outcome.losses.append(sum(losses) / accumulation)
        if step == 1:
            accelerator.save_state(f"{output}/checkpoint-2")
    outcome.end = trainable_weights(model)
    with torch.no_grad():
        batch = ids[:BATCH].to(accelerator.device)
        outcome.evaluation = model.eval()(input_ids=batch, labels=batch).loss.item()
    accelerator.save_state(f"{output}/final")
    return accelerator, model


def _lower_the_scale(accelerator):
    """Lower the loss scale so that no step overflows. Overflow has a test of its own."""
    if accelerator.scaler is not None:
        accelerator.scaler._init_scale = 256.0


def run(job, base, output, ranks=1, resume=None, **settings):
    """Train, evaluate, save and generate. `settings` are KT's, without their prefix."""
    os.environ.update({f"ACCELERATE_KT_{name.upper()}": str(value) for name, value in settings.items()})
    transformers.set_seed(0)
    outcome, has_gpu = Outcome(), torch.cuda.is_available()
    if has_gpu:
        gc.collect()
        torch.cuda.reset_peak_memory_stats(device := _own_gpu())
        before = torch.cuda.memory_allocated(device)
    accelerator, model = (_run_loop if job.front == "loop" else _run_trainer)(job, base, output, ranks, resume, outcome)
    outcome.summary = accelerate_kt.describe(model)
    if not job.has_scores:
        prompt = torch.tensor(PROMPT, device=accelerator.device)
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        answer = accelerator.unwrap_model(model).eval().generate(input_ids=prompt, **options)
        outcome.generated, outcome.logits = answer.sequences.cpu(), answer.logits[0].float().cpu()
    outcome.peak = torch.cuda.max_memory_allocated(device) - before if has_gpu else 0
    return outcome


def _own_gpu():
    torch.cuda.init()
    return int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()


def assert_close_by_name(actual, expected, tolerance, what):
    """Compare each tensor by its relative error. One that is nearly zero is held to the size of the others."""
    assert expected, f"no {what}s"
    floor = torch.stack([tensor.float().norm() for tensor in expected.values()]).max() / 100
    assert floor > 0
    for name in actual.keys() | expected.keys():  # under FSDP2 a gradient that nothing gave is zeros
        ours, theirs = (torch.as_tensor(side.get(name, 0.0)).float() for side in (actual, expected))
        error = (ours - theirs).norm() / max(theirs.norm(), floor)
        assert error <= tolerance, f"the {what} of {name} is {error:.2%} off"


TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.15}


def assert_same_training(actual, expected, precision):
    tolerance = TOLERANCES[precision]
    assert len(expected.losses) == STEPS
    torch.testing.assert_close(actual.losses, expected.losses, rtol=tolerance / 10, atol=tolerance / 10)
    torch.testing.assert_close(actual.norms, expected.norms, rtol=tolerance, atol=0)
    assert actual.start.keys() == expected.start.keys()
    assert_close_by_name(actual.grads, expected.grads, tolerance, "gradient")
    assert_close_by_name(actual.updates, expected.updates, tolerance, "update")
