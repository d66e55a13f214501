"""The names of the sequence values that the losses on pairs read."""

REFERENCE = "reference"
"""The sequence's summed log-probability under the model before step 1."""
MEAN_CHOSEN_TOKENS = "meanChosenTokens"
"""The mean number of trained tokens in a chosen answer, over the whole step or over all held-out pairs."""
