"""Foredraft inside other libraries."""
