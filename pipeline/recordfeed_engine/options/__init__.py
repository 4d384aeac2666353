"""The options model: plain JSON and AttrValue JSON, validated in one place."""
