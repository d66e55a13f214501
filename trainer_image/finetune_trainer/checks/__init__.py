"""Start-up checks of the fast path against a plain reference."""
