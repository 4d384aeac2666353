"""What a server knows of the files under ROOT, and keeps until they change."""
