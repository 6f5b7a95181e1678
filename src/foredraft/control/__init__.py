"""The drafting policy, and its estimates of pass times and acceptance. It holds no text."""
