"""Turns examples into the packed micro-batches of each step and rank."""
