"""Reads a JSONL file of conversations and turns it into batches. Only the last answer of each is learned."""

import difflib
import json
import re
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_DATA = Path(__file__).parent / "data" / "home_commands.jsonl"
EXPERT_WEIGHTS = ["experts.gate_up_proj", "experts.down_proj"]
IGNORED = -100
ROLES = ("system", "developer", "user", "assistant", "tool")
FORMS = (
    'Write each line as {"prompt": "...", "completion": "..."}, or as '
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.'
)
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined keep a byte order mark between them


def read_conversations(path):
    """From one JSON object after another, or from a JSON list of them."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}. Give the path of a JSONL file.") from None
    text = re.sub(r"(?s)\A(\s*)\[(\s*(?:\{.*)?)\]\s*\Z", r"\1 \2", text)  # a list, without its brackets
    # A bare number is the text that it looks like, and so is a tab inside quotes.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=str, parse_float=str, strict=False)
    conversations, end = [], 0
    while (start := _GAP.match(text, end).end()) < len(text):
        try:
            row, end = decoder.raw_decode(text, start)
            conversations.append(_messages(row))
        except ValueError as error:
            line = text.count("\n", 0, start) + 1
            raise SystemExit(f"{path}, line {line}: {error}. {FORMS}") from None
    if not conversations:
        raise SystemExit(f"{path} holds no examples. {FORMS}")
    return conversations


def _without_repeats(pairs):
    row = {}
    for key, value in pairs:
        if row.setdefault(key, value) != value:
            raise ValueError(f"`{key}` is given twice")
    return row


def _messages(row):
    if not isinstance(row, dict):
        raise ValueError("this is not a JSON object")
    match row:
        case {"prompt": str(prompt), "completion": str(completion)}:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        case {"messages": list(messages)}:
            pass
        case {"prompt": list(prompt), "completion": list(completion)}:
            messages = prompt + completion
        case {"messages": _}:
            raise ValueError("`messages` must be a list")
        case {"prompt": _, "completion": _}:
            raise ValueError("`prompt` and `completion` must both be text, or both be lists of messages")
        case _:
            raise _lacking(row, ("prompt", "completion", "messages"))
    messages = [_message(message) for message in messages]
    has_question = any(message["content"].strip() for message in messages[:-1])
    if not has_question or messages[-1]["role"] != "assistant" or not messages[-1]["content"].strip():
        raise ValueError("no question followed by an answer")
    return messages


def _message(message):
    match message:
        case {"role": role, "content": str()} if str(role).strip().lower() in ROLES:
            return message | {"role": role.strip().lower()}
        case {"role": role, "content": str()}:  # a chat template may drop such a message without a word
            raise ValueError(f"`role` is {role!r}, but must be one of {', '.join(ROLES)}")
        case {"role": _, "content": content}:
            raise ValueError(f"`content` is {content!r}, but must be text")
        case dict():
            raise _lacking(message, ("role", "content"))
    raise ValueError(f"a message is {message!r}, but must have a `role` and a `content`")


def _lacking(row, keys):
    """Other keys, such as an id, are fine. One counts as misspelt only when a key like it is missing."""
    missing = [key for key in keys if key not in row]
    for key in (key for key in row if key not in keys):
        if nearest := difflib.get_close_matches(key.lower(), missing, n=1):
            return ValueError(f"unknown key `{key}`, which may be meant as `{nearest[0]}`")
    return ValueError(f"there is no `{missing[0]}`")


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
