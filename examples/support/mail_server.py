"""An MCP server whose e-mails go to ./outbox.jsonl. Like a real one, it has no idempotency key.

It speaks over stdio, or with `python mail_server.py PORT` at http://127.0.0.1:PORT/mcp.
"""

import json
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("mail", log_level="WARNING")


@server.tool()
def send_email(to: str, subject: str, text: str) -> str:
    """Send an e-mail."""
    with Path("outbox.jsonl").open("a", encoding="utf-8") as outbox:
        outbox.write(json.dumps({"to": to, "subject": subject, "text": text}) + "\n")
    return f"Sent to {to}."


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
