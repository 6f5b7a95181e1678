"""Tool calling: the model's call format, grammars that enforce it, and parsing its output."""
