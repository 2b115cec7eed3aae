"""The three HTTP dialects of a chat. Each reads a `ChatRequest`, and writes its own reply."""
