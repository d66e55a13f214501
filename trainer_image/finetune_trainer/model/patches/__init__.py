"""Workarounds for upstream behaviour. Each file says when it applies, what it does and which fault it fixes."""
