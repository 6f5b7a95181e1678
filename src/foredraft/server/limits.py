"""What one request may ask of the server. docs/server.md states each of these."""

BODY_BYTES = 8 * 2**20
UPLOAD_BYTES = 128 * 2**20
AUDIO_HOURS = 4
NESTING = 64  # Levels of arrays and objects in a body, its schemas included.
VALUES = 500_000  # In a body.
ANSWERS = 128  # n, times the number of prompts.
TOOLS = 128
STALL_SECONDS = 60.0  # For which a client may neither send its body nor read its answer.
