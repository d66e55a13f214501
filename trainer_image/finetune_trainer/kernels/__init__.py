"""Fast implementations of attention and of common layers."""
