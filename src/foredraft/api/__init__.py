"""The LLM class, and what it needs to turn options into parts."""
