"""The KT questions of `accelerate config`."""

from accelerate_kt.config import keys


def ask_for_kt_config(distributed_type: str) -> dict[str, object] | None:
    """Ask whether to use KT and with which settings. Return the `kt_config:` section, or None for no KT."""
    if distributed_type in ("DEEPSPEED", "MEGATRON_LM", "XLA"):
        return None
    if not _ask(keys.ENABLED, "Keep the routed experts of a MoE model in host memory (KTransformers)? [yes/NO]: "):
        return None
    answers = {key.name: _ask(key, f"{key.name}: {key.help} [unset]: ") for key in keys.KEYS if key.reader == "engine"}
    return {keys.ENABLED.name: True} | {name: answer for name, answer in answers.items() if answer is not None}


def _ask(key: keys.Key, question: str) -> object:
    """Ask until the answer is valid. Return None for an empty one."""
    while True:
        try:
            answer = input(question).strip()
        except EOFError:  # answers piped in by a script that was written for upstream's questions
            return None
        try:
            return key.read(answer, "The answer") if answer else None
        except ValueError as error:
            print(error)
