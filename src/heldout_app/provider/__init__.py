"""What a provider does: offering a model, and answering for it."""
