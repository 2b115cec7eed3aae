"""An ordinary agent that knows nothing of Endstop. It reads OPENAI_BASE_URL and OPENAI_API_KEY."""

import json

from openai import OpenAI

SECRET, MAX_GUESSES = 3, 4
GUESS = {
    "type": "json_schema",
    "name": "guess",
    "schema": {
        "type": "object",
        "properties": {"number": {"type": "integer", "minimum": 1, "maximum": 5}},
        "required": ["number"],
        "additionalProperties": False,
    },
}


def main():
    client = OpenAI()
    history = [{"role": "user", "content": "Guess my number, from 1 to 5."}]
    for _ in range(MAX_GUESSES):
        reply = client.responses.create(model="gpt-5", input=history, text={"format": GUESS})
        guess = json.loads(reply.output_text)["number"]
        if guess == SECRET:
            return print("won")
        hint = "higher" if guess < SECRET else "lower"
        history += [*reply.output, {"role": "user", "content": f"No, it is {hint}. Guess again."}]
    return print("lost")


if __name__ == "__main__":
    main()
