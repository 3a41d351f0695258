"""Values on the wire: a form, which is a tree of types and shapes, and a row of bytes."""
