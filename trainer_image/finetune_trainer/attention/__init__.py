"""The one attention function, and the description of who sees whom that it takes."""
