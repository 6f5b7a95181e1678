"""From prompts, messages and options to a checked request, and from that to a sequence."""
