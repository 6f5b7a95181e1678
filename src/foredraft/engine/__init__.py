"""The decoding loop, the scheduler that feeds it, and the prefix cache."""
