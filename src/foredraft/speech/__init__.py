"""Speech to text: audio files, 30-second windows, and Whisper's tokens."""
