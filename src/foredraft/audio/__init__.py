"""From a file or an array to windows of samples, and from Whisper's tokens to timed text."""
