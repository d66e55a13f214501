"""Readers for file formats. They read row by row, and never guess the type of a value."""
