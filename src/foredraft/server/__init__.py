"""OpenAI's HTTP interface to a model. See docs/server.md."""
