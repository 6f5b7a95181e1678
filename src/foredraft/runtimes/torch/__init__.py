"""Any transformers model behind the Model and Cache contracts, on any device."""
