"""Readers for file formats. They read row by row, and never guess the type of a value.

`datasets.load_dataset` is not used, because it retypes values and copies every file into its cache.
"""
