"""Methods replaced on single objects for quantized weights and for context parallelism."""

from accelerate_kt.patching.patch import InstancePatch

FOUR_BIT_WEIGHT_CLASS = InstancePatch(
    "the weight of a bitsandbytes `Linear4bit` under FSDP2 or ZeRO",
    "__class__",
    why="Accelerate shards it properly only as a plain `Parameter`, and PEFT merges only into a `Params4bit`.",
    until="FSDP2 and ZeRO keep a `Params4bit` and its scales.",
)
FOUR_BIT_FORWARD = InstancePatch(
    "a bitsandbytes `Linear4bit` with a bias, under FSDP2 or ZeRO",
    "forward",
    why="It swaps the bias's data for a copy in the compute dtype, which no later all-gather would refresh.",
    until="bitsandbytes casts the bias without storing the result.",
)
FOUR_BIT_MERGE, FOUR_BIT_UNMERGE = (
    InstancePatch(
        "a PEFT layer around a sharded `Linear4bit`",
        name,
        why="PEFT needs the whole weight, and replaces it with a new parameter that is not sharded.",
        until="PEFT merges into sharded 4-bit weights.",
    )
    for name in ("merge", "unmerge")
)
QUANTIZED_FSDP_PARAM_CLASS = InstancePatch(
    "FSDP2's `FSDPParam` of a quantized weight or its scale",
    "__class__",
    why="FSDP2 casts all of a unit's parameters to one dtype, and these must be gathered as they are.",
    until="FSDP2 takes a precision policy for a single parameter.",
)
QUANTIZER_STATE_DICT = InstancePatch(
    "a Transformers quantizer, during `save_pretrained`",
    "get_state_dict_and_metadata",
    why="Its result replaces the gathered `state_dict` that the caller gave, even if it has none of its own.",
    until="`save_pretrained` writes the state that it is given.",
)

# A `TorchFunctionMode` cannot take the place of the next three. It is switched off while it handles `backward`, so the
# layers that gradient checkpointing recomputes would silently attend to this rank's tokens only.
_FUNCTIONAL = "`torch.nn.functional`, inside a context parallel block"
CONTEXT_PARALLEL_ATTENTION = InstancePatch(
    _FUNCTIONAL,
    "scaled_dot_product_attention",
    why="Queries must attend to the other ranks' tokens. torch's ring attention has no CPU kernel and takes no mask.",
)
CONTEXT_PARALLEL_CROSS_ENTROPY, CONTEXT_PARALLEL_NLL_LOSS = (
    InstancePatch(_FUNCTIONAL, name, why="A mean on each rank would overweight the tokens of a rank with few labels.")
    for name in ("cross_entropy", "nll_loss")
)
CONTEXT_PARALLEL_ROUTER_LOSS = InstancePatch(
    "the module of a Transformers model family, inside a context parallel block",
    "load_balancing_loss_func",
    why="The router loss is a product of two means over tokens, so it is not the mean of the ranks' own losses.",
)
CONTEXT_PARALLEL_LABEL_SMOOTHER = InstancePatch(
    "a `Trainer`, inside a context parallel block",
    "label_smoother",
    why="It shifts and counts the labels within one rank's part of the sequence.",
    until="Trainer smooths labels over the whole sequence.",
)
CONTEXT_PARALLEL_GATHER = InstancePatch(
    "a context parallel `Trainer`, during evaluation",
    "gather_function",
    why="It gathers each sample once for every rank that shares it.",
    until="`gather_for_metrics` knows which ranks share a batch.",
)
