"""What a daemon leaves for its successor, and how the successor carries on from it."""
