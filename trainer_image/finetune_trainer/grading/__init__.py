"""Graders, which score generated answers in processes of their own."""
