"""The attention function for packed sequences, and the gathering of keys and values that it needs."""
