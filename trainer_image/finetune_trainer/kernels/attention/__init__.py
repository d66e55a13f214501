"""Small adapters from segments to each attention kernel."""
