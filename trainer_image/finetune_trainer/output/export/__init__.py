"""Exports the tuned model in the form that stock transformers and PEFT load."""
