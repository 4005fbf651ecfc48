"""What a version keeps on disk: the stored formats, their migrations, and their readers."""
