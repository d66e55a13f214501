"""From a spec to stored examples and facts: all that a job does before it holds a GPU."""
