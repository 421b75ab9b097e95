"""Read a file of conversations and turn it into batches. The loss covers only the last answer of each."""

import csv
import difflib
import io
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_DATA = Path(__file__).parent / "data" / "home_commands.jsonl"
EXPERT_WEIGHTS = ["experts.gate_up_proj", "experts.down_proj"]
IGNORED = -100
ROLES = ("system", "developer", "user", "assistant", "tool")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# Each layout's keys for the question and the answer, or for the whole conversation.
LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
)
FORMAT_HINT = (
    'Write each line as {"prompt": "...", "completion": "..."}, or as '
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}. '
    "Alpaca's and ShareGPT's keys work too."
)
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined keep a byte order mark between them


def read_conversations(path):
    """Return each example's messages, from JSON, JSON lines, CSV, TSV or Parquet."""
    read = {".csv": _table_rows, ".tsv": _table_rows, ".parquet": _parquet_rows}.get(
        Path(path).suffix.lower(), _json_rows
    )
    conversations, unused = [], {}
    try:
        for place, row in read(Path(path).expanduser()):
            try:
                messages, rest = _messages(row)
            except ValueError as error:
                raise SystemExit(f"{path}, {place}: {error}. {FORMAT_HINT}") from None
            conversations.append(messages)
            unused |= rest
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror or error}. Give a JSONL, CSV or Parquet file.") from None
    if not conversations:
        raise SystemExit(f"{path} holds no examples. {FORMAT_HINT}")
    if unused:
        print(f"{path}: the model does not see {', '.join(f'`{key}`' for key in unused)}.", file=sys.stderr)
    return conversations


def _json_rows(path):
    """Yield each row's place and value, from consecutive JSON objects or a JSON list of them."""
    text = re.sub(
        r"(?s)\A(\s*)\[(\s*(?:\{.*)?)\]\s*\Z", r"\1 \2", path.read_text("utf-8-sig")
    )  # without a list's brackets
    # A bare number is the text that it looks like, and so is a tab inside quotes.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_int=str, parse_float=str, strict=False)
    line, counted, end = 1, 0, 0
    while (start := _GAP.match(text, end).end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise SystemExit(f"{path}, line {line}: {error}. {FORMAT_HINT}") from None
        yield f"line {line}", row


def _table_rows(path):
    """Yield each CSV or TSV row's place and cells, as text. `datasets` would guess types, and change 007 or None."""
    text = path.read_text("utf-8-sig")
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    dialect = csv.excel_tab if path.suffix.lower() == ".tsv" else csv.excel
    reader = csv.DictReader(io.StringIO(text), dialect=dialect, strict=True)
    try:
        for row in reader:
            if None in row or len(row) < len(reader.fieldnames):
                raise csv.Error("there are more cells than distinct column names")
            yield f"line {reader.line_num}", {name.strip(): cell for name, cell in row.items()}
    except csv.Error as error:
        raise SystemExit(f"{path}, line {reader.reader.line_num}: {error}. Put each cell in double quotes.") from None


def _parquet_rows(path):
    from datasets import Dataset

    with tempfile.TemporaryDirectory() as cache:
        try:
            rows = Dataset.from_parquet(str(path), cache_dir=cache, keep_in_memory=True)
        except ValueError as error:
            raise SystemExit(f"Cannot read {path}: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _without_repeats(pairs):
    row = {}
    for key, value in pairs:
        if row.setdefault(key, value) != value:
            raise ValueError(f"`{key}` is given twice")
    return row


def _messages(row):
    """Return a row's messages, and what else it holds."""
    if not isinstance(row, dict):
        raise ValueError("this is not a JSON object")
    layouts = [keys for keys in LAYOUTS if all(key in row for key in keys)]
    if not layouts:
        raise _missing_key_error(row, ("prompt", "completion", "messages", "instruction", "output", "conversations"))
    keys = next((keys for keys in layouts if all(row[key] for key in keys)), layouts[0])  # a table has every column
    rest = {key: value for key, value in row.items() if key not in keys and value not in (None, "", [])}
    match [row[key] for key in keys]:
        case [list(messages)]:
            pass
        case [str(question), str(answer)]:
            details = [_text(rest, key) for key in ("input", "context") if key in rest]
            turns = [*_history(rest), ("\n\n".join(filter(None, [question, *details])), answer)]
            messages = [
                {"role": role, "content": text}
                for turn in turns
                for role, text in zip(("user", "assistant"), turn, strict=True)
            ]
        case [list(question), list(answer)]:
            messages = question + answer
        case [_]:
            raise ValueError(f"`{keys[0]}` must be a list")
        case _:
            raise ValueError(f"`{keys[0]}` and `{keys[1]}` must both be text, or both be lists of messages")
    messages = [_message(message) for message in messages]
    has_question = any(message["content"].strip() for message in messages[:-1])
    if not has_question or messages[-1]["role"] != "assistant" or not messages[-1]["content"].strip():
        raise ValueError("no question followed by an answer")
    for key in (key for key in ("system", "system_prompt") if key in rest):
        system = {"role": "system", "content": _text(rest, key)}
        if messages[0]["role"] != "system":
            messages.insert(0, system)
        elif messages[0]["content"] != system["content"]:
            raise ValueError(f"`{key}` differs from the system message")
    if misplaced := [key for key in ("input", "context", "history", "tools") if key in rest]:
        raise ValueError(f"`{misplaced[0]}` would not reach the model. Write it into the messages")
    return messages, rest


def _text(rest, key):
    if not isinstance(text := rest.pop(key), str):
        raise ValueError(f"`{key}` is {text!r}, but must be text")
    return text


def _history(rest):
    turns = rest.pop("history", [])
    if not isinstance(turns, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        raise ValueError("`history` must be a list of [question, answer] pairs")
    return turns


def _message(message):
    match message:
        case {"from": role, "value": content}:
            return _message({"role": SHAREGPT_ROLES.get(str(role).strip().lower(), role), "content": content})
        case {"role": role, "content": str()} if str(role).strip().lower() in ROLES:
            return {key: value for key, value in message.items() if value is not None} | {"role": role.strip().lower()}
        case {"role": role, "content": str()}:  # a chat template may drop such a message without a word
            raise ValueError(f"`role` is {role!r}, but must be one of {', '.join(ROLES)}")
        case {"role": _, "content": content}:
            raise ValueError(f"`content` is {content!r}, but must be text")
        case dict():
            raise _missing_key_error(message, ("role", "content"))
    raise ValueError(f"a message is {message!r}, but must have a `role` and a `content`")


def _missing_key_error(row, keys):
    """Return the error for a missing key. Another key, such as an id, counts as misspelled only if it is similar."""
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
