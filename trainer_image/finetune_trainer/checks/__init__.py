"""Checks that compare the trainer's fast path and its export with plain implementations."""
