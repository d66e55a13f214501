"""Starts the ranks, watches them, and reports how they ended."""
