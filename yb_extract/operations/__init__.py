"""What an Extract and a Replicat share that needs parameters, trail and daemon together. No database code."""
