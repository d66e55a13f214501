"""Starting ranks, watching them, and naming how they ended."""
