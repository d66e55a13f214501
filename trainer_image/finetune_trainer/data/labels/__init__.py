"""The labels of a classifier's rows: how they are read, numbered and stored."""
