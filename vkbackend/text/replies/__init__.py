"""What a reply holds besides text: thinking, tool calls and JSON. Each has a grammar to enforce, and a reader."""
