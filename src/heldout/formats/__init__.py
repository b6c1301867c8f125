"""Every stored or signed format. docs/reference/formats.md describes them."""
