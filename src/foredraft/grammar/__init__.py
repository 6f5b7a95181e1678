"""Constrained decoding with a JSON schema or a Lark grammar, by llguidance in worker processes."""
