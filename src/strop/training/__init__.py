"""Fine-tuning: losses, optimizers, and the step that joins them to a model."""
