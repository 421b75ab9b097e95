"""Reads a JSONL file of conversations and turns it into batches. Only the last answer of each is learned."""

import json
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_DATA = Path(__file__).parent / "data" / "home_commands.jsonl"
EXPERT_WEIGHTS = ["experts.gate_up_proj", "experts.down_proj"]
IGNORED = -100
FORMS = (
    'Write each line as {"prompt": "...", "completion": "..."}, or as '
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.'
)


def read_conversations(path):
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Give the path of a JSONL file saved as UTF-8.") from None
    conversations = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                conversations.append(_messages(json.loads(line)))
        except json.JSONDecodeError as error:
            raise SystemExit(f"{path}, line {number}, column {error.colno}: {error.msg}. {FORMS}") from None
        except ValueError as error:
            raise SystemExit(f"{path}, line {number}: {error}. {FORMS}") from None
    return conversations


def _messages(row):
    match row:
        case {"prompt": str(prompt), "completion": str(completion)}:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        case {"messages": list(messages)}:
            pass
        case {"prompt": list(prompt), "completion": list(completion)}:
            messages = prompt + completion
        case _:
            raise ValueError("no prompt and completion as text, and no list of messages")
    if not all(isinstance(m, dict) and isinstance(m.get("content"), str) and "role" in m for m in messages):
        raise ValueError("a message lacks a role or text content")
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or not messages[-1]["content"].strip():
        raise ValueError("no question followed by an answer")
    return messages


def token_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]


def encode(tokenizer, messages):
    ids, question = token_ids(tokenizer, messages), token_ids(tokenizer, messages[:-1], add_generation_prompt=True)
    return {"input_ids": ids, "labels": [IGNORED] * len(question) + ids[len(question) :]}


def collate(examples):
    def padded(rows, value):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    return {
        "input_ids": padded([example["input_ids"] for example in examples], 0),
        "attention_mask": padded([[1] * len(example["input_ids"]) for example in examples], 0),
        "labels": padded([example["labels"] for example in examples], IGNORED),
    }
