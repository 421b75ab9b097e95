# DISABLE_VERSION_CHECK=1 accelerate launch --use_kt -m llamafactory.launcher examples/llama_factory/lora.yaml
model_name_or_path: Qwen/Qwen3-30B-A3B
template: qwen3_nothink
dataset_dir: examples/llama_factory
dataset: home_commands
output_dir: output/llama_factory

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 8
lora_alpha: 16
# PEFT maps the last three to this family's grouped experts. `all` finds only linear layers, so it misses them.
lora_target: q_proj,v_proj,gate_proj,up_proj,down_proj
# Otherwise one process loads the whole model onto the GPU.
low_cpu_mem_usage: false
# Trainer's gradient checkpointing in place of LLaMA-Factory's own, which fails on Transformers 5.27.
disable_gradient_checkpointing: true
gradient_checkpointing: true

bf16: true
per_device_train_batch_size: 4
learning_rate: 1.0e-4
num_train_epochs: 1
logging_steps: 1
