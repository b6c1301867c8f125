"""How the courier runs commands and moves files at a site: locally, or over ssh."""
