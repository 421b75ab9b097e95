"""Measure how much of a 4-bit model each rank holds after a training step, against one process."""

import argparse
import gc
import tempfile

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from on_ranks import on_ranks

CONFIG = LlamaConfig(
    vocab_size=256, hidden_size=512, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=8
)


def plugin_for(backend):
    if backend == "fsdp2":
        return {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2)}
    zero = {"stage": 3, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    return {"deepspeed_plugin": DeepSpeedPlugin({"zero_optimization": zero, "train_micro_batch_size_per_gpu": 1})}


def bytes_in(tensors):
    """Add up the storage behind the tensors, so that a view of a weight counts as the whole weight."""
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.data_ptr()}.values())


def measure(size, backend, storage, folder):
    accelerator = Accelerator(**plugin_for(backend) if size > 1 else {})
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_quant_storage=storage)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    model, optimizer = accelerator.prepare(model, optimizer)

    ids = torch.arange(8, device=accelerator.device)[None]
    model.train()
    accelerator.backward(model(input_ids=ids, labels=ids, use_cache=False).loss)
    optimizer.step()
    optimizer.zero_grad()

    gc.collect()
    packed = [module.weight for module in model.modules() if hasattr(module, "quant_state")]
    packed += [weight.ds_tensor for weight in packed if hasattr(weight, "ds_tensor")]
    alive = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    accelerator.end_training()
    return bytes_in(packed), bytes_in(t for t in alive if type(t).__name__ != "FakeTensor" and not t.is_meta)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["fsdp2", "zero3"], default="fsdp2")
    parser.add_argument("--storage", choices=["uint8", "bfloat16", "float16", "float32"], default="uint8")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    arguments = parser.parse_args()

    print("| Ranks | 4-bit weights | Every live tensor |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(CONFIG).save_pretrained(folder)
        alone = None
        for size in (1, *arguments.ranks):
            held = max(on_ranks(size, measure, size, arguments.backend, arguments.storage, folder))
            alone = alone or held
            cells = [f"{own / 1e6:.1f} MB ({own / whole:.1%})" for own, whole in zip(held, alone, strict=True)]
            print(f"| {size} | {' | '.join(cells)} |", flush=True)
            if held[0] > 1.01 * alone[0] / size:
                raise SystemExit(f"A rank holds more than 1/{size} of the 4-bit weights.")


if __name__ == "__main__":
    main()
