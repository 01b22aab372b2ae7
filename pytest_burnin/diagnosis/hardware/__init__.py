"""What a server and a fabric are made of, and how they are repaired."""
