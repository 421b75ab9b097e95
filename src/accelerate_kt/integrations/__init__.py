"""Private: the few places where Transformers and PEFT need a hand."""
