"""Fused forms of common layers, which move less memory and keep less of it for the backward pass.

They use torch.compile instead of Liger, because it comes with torch for NVIDIA and AMD, and because the same functions
also run on a CPU, where they are tested.
"""
