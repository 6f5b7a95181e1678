"""What a command found, as blocks that the terminal and the HTML page both show."""
