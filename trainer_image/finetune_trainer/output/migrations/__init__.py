"""Reads what earlier releases stored in an output, so that their runs still resume and export.

Each module is named after the stored format that it reads. Nothing here is ever written in an earlier format.
"""
