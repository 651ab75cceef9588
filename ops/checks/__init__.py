"""What the ops refuse, and why."""
