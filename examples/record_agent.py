"""Runs agent.py unchanged in a few sessions, rewards each, and exports them.

Usage: python examples/record_agent.py [OUTPUT] [MODEL]. The agent needs the `openai` package.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDSTOP = [sys.executable, "-m", "endstop"]
ROLLOUTS = 3


def rollout(session_url, admin_key):
    variables = os.environ | {"OPENAI_BASE_URL": f"{session_url}/v1", "OPENAI_API_KEY": "none"}
    agent = [sys.executable, Path(__file__).with_name("agent.py")]
    outcome = subprocess.check_output(agent, env=variables, text=True).strip()
    reward = json.dumps({"reward": float(outcome == "won")}).encode()
    headers = {"Authorization": f"Bearer {admin_key}", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{session_url}/reward", reward, headers)).close()


def main(output="trajectories.jsonl", model=SMALL_MODEL):
    admin_key = secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder:
        sessions = Path(folder, "sessions.db")
        serve = [*ENDSTOP, "serve", model, "--port", "0", "--sessions", sessions]
        variables = os.environ | {"ENDSTOP_SERVER_ADMIN_KEY": admin_key}
        with subprocess.Popen(serve, env=variables, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = wait_for_url(server)
                for number in range(ROLLOUTS):
                    rollout(f"{url}/sessions/rollout-{number}", admin_key)
            finally:
                server.terminate()
        subprocess.run([*ENDSTOP, "export", sessions, "-o", output, "--overwrite"], check=True)
    for row in map(json.loads, Path(output).read_text().splitlines()):
        counts = f"{sum(row['loss_mask'])} of {len(row['token_ids'])} tokens in the loss"
        print(f"{row['session_id']}: reward {row['reward']}, {len(row['turns'])} turns, {counts}")


def wait_for_url(server):
    for line in server.stderr:
        if line.startswith("Serving "):
            return line.split()[-1]
        print(line, end="", file=sys.stderr)
    sys.exit("The server did not start.")


if __name__ == "__main__":
    main(*sys.argv[1:])
