"""The test-time loop, and the methods that it runs."""
