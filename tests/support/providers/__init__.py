"""Mock model providers that run on the loopback interface."""
