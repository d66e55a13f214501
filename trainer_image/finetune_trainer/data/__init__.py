"""From files of rows to tokens and labels."""
