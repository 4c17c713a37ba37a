"""What the writers of new files share. A graph is rewritten until it holds only the operators of one format."""
