"""File formats, read row by row with no value retyped."""
