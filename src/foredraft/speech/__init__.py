"""Speech to text: audio files, windows of sound, and Whisper's tokens."""
