"""Fetching the model and finding the data files."""
