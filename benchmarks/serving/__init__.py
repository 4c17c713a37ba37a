"""The server beside its peers, and under replacement."""
