"""Fine-tune a pretrained MoE with LoRA on its experts alone, which stay in host memory. Run it with `make demo`."""

import argparse
import itertools
import random
from importlib.util import find_spec
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import KTransformersPlugin, set_seed
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from accelerate_kt import stats
from chat_data import (
    DEFAULT_DATA,
    DEFAULT_MODEL,
    EXPERT_WEIGHTS,
    IGNORED,
    collate,
    encode,
    read_conversations,
    token_ids,
)

MOST_HELD_OUT = 12


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", default=DEFAULT_DATA, help="JSON, CSV or Parquet: chat, Alpaca or ShareGPT")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a MoE with a chat template")
    parser.add_argument("--output", default="output/demo-adapter", help="where the adapter is saved")
    parser.add_argument("--steps", type=int, default=12, help="optimizer steps")
    parser.add_argument("--batch_size", type=int, default=4, help="examples in a step")
    parser.add_argument("--learning_rate", type=float, default=1e-3, help="at its peak")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch_size) < 1:
        parser.error("--steps and --batch_size must be 1 or more")
    return arguments


def hold_out(conversations, path):
    """Split the conversations into a training set and a held-out set. A repeated example is never in both."""
    distinct = list({repr(messages): messages for messages in conversations}.values())
    if len(distinct) < 2:
        raise SystemExit(f"{path} needs at least 2 different examples, one to hold out, but has {len(distinct)}.")
    held_out = random.Random(0).sample(distinct, min(MOST_HELD_OUT, max(1, len(distinct) // 5)))
    return [messages for messages in conversations if messages not in held_out], held_out


@torch.no_grad()
def report(when, model, tokenizer, held_out, batch_size, device):
    """Print and return the loss on the held-out answers, and print the model's own answer to the first."""
    model.eval()
    total, tokens = 0.0, 0
    for batch in DataLoader([encode(tokenizer, messages) for messages in held_out], batch_size, collate_fn=collate):
        count = (batch["labels"] != IGNORED).sum().item()
        total += model(**{name: values.to(device) for name, values in batch.items()}).loss.item() * count
        tokens += count
    question = torch.tensor([token_ids(tokenizer, held_out[0][:-1], add_generation_prompt=True)], device=device)
    answer = model.generate(
        input_ids=question, attention_mask=torch.ones_like(question), max_new_tokens=40, do_sample=False
    )
    text = tokenizer.decode(
        answer[0, question.shape[1] :], skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    print(f"\n{when} training: held-out loss {total / tokens:.3f}")
    print(f"  Question: {held_out[0][-2]['content']}")
    print(f"  Answer:   {' '.join(text.split())}")
    print(f"  Wanted:   {held_out[0][-1]['content']}\n")
    return total / tokens


def draw(losses, expert_load, file):
    """Save a picture of each step's loss, and of each expert's tokens relative to an even spread."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, len(losses) + 1), losses, marker="o")
    left.set(title="Training loss", xlabel="Step")
    image = right.imshow(expert_load / expert_load.float().mean(1, keepdim=True), aspect="auto", vmin=0)
    right.set(title="Load of the experts", xlabel="Expert", ylabel="Layer")
    for axis in (left.xaxis, right.xaxis, right.yaxis):
        axis.get_major_locator().set_params(integer=True)
    figure.colorbar(image, label="Tokens over the layer's mean")
    figure.savefig(file)


def main():
    arguments = parse_arguments()
    training, held_out = hold_out(read_conversations(arguments.data), arguments.data)
    set_seed(0)

    has_bf16_gpu = torch.cuda.is_available() and torch.cuda.is_bf16_supported()
    accelerator = Accelerator(
        kt_config=KTransformersPlugin(enabled=True), mixed_precision="bf16" if has_bf16_gpu else "no"
    )
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="bfloat16" if has_bf16_gpu else "float32")
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=EXPERT_WEIGHTS, task_type="CAUSAL_LM")
    model = get_peft_model(model, lora)

    examples = [encode(tokenizer, messages) for messages in training]
    loader = DataLoader(examples, arguments.batch_size, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=arguments.learning_rate)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, arguments.steps)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

    before = report("Before", model, tokenizer, held_out, arguments.batch_size, accelerator.device)
    model.train()
    batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), arguments.steps)
    losses, start = [], stats(model)
    for batch in (progress := tqdm(batches, "Training", arguments.steps, unit="step")):
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    figures = stats(model) - start
    print(f"It trained at {figures}.")
    accelerator.unwrap_model(model).save_pretrained(arguments.output)
    after = report("After", model, tokenizer, held_out, arguments.batch_size, accelerator.device)

    print(f"The held-out loss went from {before:.3f} to {after:.3f} ({after / before - 1:+.2%}).")
    print(f'The adapter is saved. Load it with peft.AutoPeftModelForCausalLM.from_pretrained("{arguments.output}").')
    if find_spec("matplotlib"):
        draw(losses, figures.expert_load, picture := Path(arguments.output, "training.png"))
        print(f"{picture} shows the loss and the experts' load.")
    else:
        print("Install matplotlib to get a picture of the loss and the experts' load too.")


if __name__ == "__main__":
    main()
