"""The code that runs in prepare and trainer pods."""
