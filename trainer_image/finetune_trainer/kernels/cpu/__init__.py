"""Speed-ups that only training on CPU uses."""
