"""Renders chats with the model's chat template, and finds the spans that are trained."""
