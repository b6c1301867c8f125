"""Every stored or signed format. docs/formats.md describes them."""
