"""Turns a spec into stored examples and facts. This is all that a job does before it holds a GPU."""
