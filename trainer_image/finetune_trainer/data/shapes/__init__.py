"""What a row means: a chat, a text or token ids."""
