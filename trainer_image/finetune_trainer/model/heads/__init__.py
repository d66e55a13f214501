"""The output layers that an objective can train, and how each turns hidden states into results."""
