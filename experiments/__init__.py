"""What only some tables need, and the speed benchmark."""
