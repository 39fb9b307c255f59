"""Parameter files in GoldenGate's syntax, read into typed settings."""
