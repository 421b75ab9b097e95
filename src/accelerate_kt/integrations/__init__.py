"""Private: the few places where torch, Transformers and PEFT need a hand."""
