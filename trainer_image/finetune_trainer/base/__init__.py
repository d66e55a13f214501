"""What every other layer may use: the mesh, storage, comparisons and limits."""
