"""The routed experts of a mixture of experts (MoE), computed as grouped matmuls over rows that are sorted by expert.

A token with `top_k` experts has that many slots, numbered `token * top_k + choice`. Each slot is one row.
"""
