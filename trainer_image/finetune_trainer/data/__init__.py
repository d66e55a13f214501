"""Reads dataset files and turns their rows into tokens and labels."""
