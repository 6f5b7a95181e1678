"""From names to loaded targets and draft models: runtimes, what `auto` picks, memory checks."""
