"""Chats rendered by the model's template, and the spans of them that are trained."""
