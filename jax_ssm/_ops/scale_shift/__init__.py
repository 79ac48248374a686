"""The smallest whole op. docs/adding-an-op.md walks through it."""
