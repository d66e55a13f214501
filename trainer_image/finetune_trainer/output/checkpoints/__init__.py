"""Sharded checkpoints that count only once their manifest is written."""
