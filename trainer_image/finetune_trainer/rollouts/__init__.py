"""The batch source whose examples are answers that the model has just sampled and the graders have scored."""
