"""What a call is: its options, tensors and lengths. Nothing here knows a backend."""
