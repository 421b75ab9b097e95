"""Private: `accelerate-kt export`, which turns a checkpoint or an adapter into what people serve."""
