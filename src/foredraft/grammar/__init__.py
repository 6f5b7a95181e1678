"""Holds an answer to a JSON schema or a Lark grammar, through llguidance in worker processes."""
