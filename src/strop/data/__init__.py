"""Examples to train and evaluate on."""
