"""Interprets a row as a chat, a text or token ids."""
