"""Compares JSON Schemas by what they allow."""


def rules(schema):
    """Without the descriptions, which come from docstrings."""
    if not isinstance(schema, dict):
        return schema
    return {name: rules(value) for name, value in schema.items() if name != "description"}
