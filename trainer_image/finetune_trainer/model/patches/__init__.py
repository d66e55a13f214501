"""Corrections to upstream behaviour. Each file says when it applies, what it does and which fault it answers."""
