"""Fused forms of common layers, which move less memory and keep less of it for the backward pass."""
