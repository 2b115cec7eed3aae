"""Files of prompts in, files of completions out."""
