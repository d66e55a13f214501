"""Common layers with hand-written backward passes, which move less memory and keep less of it."""
