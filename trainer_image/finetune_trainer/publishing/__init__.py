"""Sends a finished result to an OCI registry or to the Hugging Face Hub. Start reading at `targets.py`."""
