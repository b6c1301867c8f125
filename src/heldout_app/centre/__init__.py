"""What a centre does: check a site, render its files, and certify its nodes."""
