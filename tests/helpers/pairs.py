"""The features that are tried two at a time, and the pairs that are refused. `make docs` draws its table from here."""

import itertools

FEATURES = {
    "lora_experts": "Host experts, LoRA",
    "full_experts": "Host experts, full",
    "ignored": "Ignored modules",
    "plan": "FSDP plan",
    "qlora": "QLoRA",
    "context": "Context parallel",
    "hsdp": "HSDP",
    "tensor": "Tensor parallel",
    "checkpointing": "Activation checkpointing",
    "accumulation": "Accumulation",
    "bf16": "bf16",
    "fp16": "fp16",
    "compile": "torch.compile",
    "offload": "CPU offload",
    "resume": "Resume",
}
PAIRS = list(itertools.combinations(FEATURES, 2))

# How an error names each feature.
WORDS = {
    "lora_experts": "host experts",
    "full_experts": "host experts",
    "ignored": "ignored_modules",
    "plan": "fsdp_plan",
    "qlora": "quantiz",
    "context": "context parallel",
    "tensor": "tensor parallel",
    "bf16": "bf16",
    "fp16": "fp16",
}

_TWICE = "Both would split the experts."
_TOO_LATE = "Transformers has sharded the model by the time that Accelerate sees it."
REFUSED = {
    ("lora_experts", "tensor"): _TWICE,
    ("full_experts", "tensor"): _TWICE,
    ("ignored", "tensor"): _TOO_LATE,
    ("plan", "tensor"): _TOO_LATE,
    ("qlora", "tensor"): "Transformers shards the packed bytes, and loses their scales.",
    ("context", "tensor"): _TOO_LATE,
    ("bf16", "fp16"): "A job has one precision. An fp16 FSDP policy under bf16 would train without loss scaling.",
}
