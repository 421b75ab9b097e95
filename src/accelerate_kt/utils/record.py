"""The one hidden attribute that accelerate-kt keeps on other libraries' objects.

It lives on the object, and not in a table beside it, so that it follows a model through wrapping and copying. It is a
plain dictionary, so that a parameter that carries one still loads with `torch.load(weights_only=True)`.
"""

from typing import TYPE_CHECKING, Any, TypedDict, Unpack

if TYPE_CHECKING:
    import torch
    from accelerate.data_loader import DataLoaderAdapter
    from torch import Tensor, nn

    from accelerate_kt.checkpoint.base_model import Baseline
    from accelerate_kt.checkpoint.load import Checkpoint
    from accelerate_kt.context_parallel.split import Split
    from accelerate_kt.moe.layers.base import ExpertLayer
    from accelerate_kt.moe.stats import Stats
    from accelerate_kt.moe.trainable import Choice
    from accelerate_kt.optim.plain_steps import PlainSteps

ATTRIBUTE = "_kt_record"


class Record(TypedDict, total=False):
    """Every field, grouped by the kind of object that has it."""

    # A module
    expert_layer: "ExpertLayer"  # that runs this module's experts
    baselines: "dict[str, Baseline]"  # of its own parameters, by name, as `prepare` left them
    is_sharded_by_prepare: bool  # and not by its user
    compute_device: "torch.device"  # of a model whose parameters FSDP2 has offloaded
    chunk_tokens: int  # see `chunk_loss`
    is_adopted: bool  # Transformers sharded it, and the FSDP settings have been applied since
    rank_local_parameters: "dict[str, nn.Parameter]"
    is_ready_for_zero: bool
    has_announced_unquantized: bool

    # A parameter
    owner: int  # the rank that holds this parameter of a `ModuleList` expert
    is_rank_local: bool
    is_replica: bool  # FSDP2 leaves it whole on every rank
    rounding_key: int  # of a weight that the lean optimizer trains. It tells its noise from that of the others.
    accumulated: int  # backward passes that have added to such a weight's gradient in this step

    # An optimizer
    plain_steps: "PlainSteps"
    takes_lean_steps: bool

    # A model's configuration, only while it loads
    quantization: dict[str, Any]  # the `quantization_config` that is hidden from Transformers

    # A data loader
    source_loader: "DataLoaderAdapter"  # from which `skip_first_batches` made this one
    running_epoch: "tuple[DataLoaderAdapter, dict[str, Any]] | None"  # the loader being iterated, and its first state
    left_epoch: dict[str, Any] | None  # the first state of an epoch that the script broke out of
    resumable_epoch: dict[str, Any] | None  # the same, from a checkpoint
    replayed_state: dict[str, Any] | None  # for the first pass after a load. Empty if that starts a new epoch.
    workers_started: bool  # in the job that saved the checkpoint

    # The launcher's arguments
    job_variables: dict[str, str]  # that the ranks get besides upstream's

    # An FSDP plugin
    chose_no_wrap: bool  # its user asked for `NO_WRAP`, which upstream stores as it does no choice

    # bitsandbytes' `QuantState`
    before_repacking: dict[str, object]  # its attributes, which the CPU's inference layout overwrites

    # The storage of a tensor that gradient checkpointing saves
    routed: "tuple[list[Tensor], object]"  # all that depends on routing

    # An `Accelerator`
    has_met_experts: bool
    choice_in_full: "Choice"  # of the model that it trains

    # A `Trainer`
    resumed_checkpoint: "Checkpoint | None"
    evaluated_sets: list[str]  # whose workers had started when the resumed checkpoint was saved
    logged_stats: "Stats | None"  # at the last log
    predicted_samples: int | None  # in the batch that context parallel ranks are evaluating
    prediction_splits: "list[Split] | None"


def record_of(holder: object) -> Record:
    """Return the object's own record, to read. It is empty if nothing has been recorded."""
    return vars(holder).get(ATTRIBUTE) or Record()


def update_record(holder: object, **fields: Unpack[Record]) -> None:
    """Set some fields. A shallow copy of the object keeps the record that it had."""
    vars(holder)[ATTRIBUTE] = {**record_of(holder), **fields}
