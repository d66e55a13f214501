"""Everything that is written to the output folder."""
