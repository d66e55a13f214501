"""Finds the images that rows refer to, computes their tokens, and stores them with the examples."""
