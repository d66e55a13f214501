"""The training loop, and the engine that takes a step."""
