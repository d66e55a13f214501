"""Building, loading, adapting and sharding the model."""
