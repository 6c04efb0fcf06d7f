"""What builds remember: blobs by their content, and small records by key."""
