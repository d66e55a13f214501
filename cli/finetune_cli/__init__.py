"""The `finetune` command, also installed as a kubectl plugin."""
