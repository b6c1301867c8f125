"""Version 1 of the signed formats, as released. Edit this package only to correct a wrong verdict.

Statements and events of version 1 are read through these classes, and then converted to the
current ones, which are free to grow. A test holds these to the released schemas in docs/schemas.
"""
