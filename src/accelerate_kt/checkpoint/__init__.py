"""Saving and loading training state and models, on any number of ranks.

A save starts in `state`, or in Trainer's patches. `plan` decides which weights it holds, `fsdp`, `state_dict` and
`storage` write them into a draft, and `commit` adds the `manifest` and publishes the draft. `load` verifies a folder,
and reads it through the same `state_dict` and `storage`. `pretrained` saves a model alone.
"""
