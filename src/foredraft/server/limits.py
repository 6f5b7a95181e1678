"""What one request may ask of the server. docs/server.md states each of these."""

BODY_BYTES = 8 * 2**20
UPLOAD_BYTES = 128 * 2**20
AUDIO_HOURS = 4
NESTING = 64  # Levels of arrays and objects in a body, its schemas included.
VALUES = 500_000  # In a body.
ANSWERS = 128  # n, times the number of prompts.
TOOLS = 128
STALL_SECONDS = 60.0  # For which a client may neither send its body nor read its answer.
SHUTDOWN_STALL_SECONDS = 5.0  # For which it may not read, once the server is told to stop.
BODY_BYTES_A_SECOND = 1024  # The slowest that a body may come, after STALL_SECONDS.
UNSENT_STEPS = 256  # Of a request. Its answers pause while so many wait for the client.
COMPILATIONS = 4  # Requests whose grammars are compiled at one time.
TOOL_TRIAL_SECONDS = 20.0  # For finding which of the tools a grammar cannot hold.
