"""The values and contracts that every other layer shares."""
