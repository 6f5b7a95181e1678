"""Learns what passes cost and what guesses yield. It holds no text."""
