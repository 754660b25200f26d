"""What is predicted: each task has its loss, metrics, pictures and columns, on plain tensors."""
