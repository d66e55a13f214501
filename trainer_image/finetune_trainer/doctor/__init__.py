"""`finetune doctor`: the trainer tests itself on this machine, with no network, model or data."""
