"""Merging a PEFT LoRA adapter into its base model while the weights are read."""
