"""An MCP server with one tool."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("tides")


@server.tool()
def high_tide(port: str) -> str:
    """Return the time of the next high tide in a port."""
    return f"In {port} it is at 14:35."


if __name__ == "__main__":
    server.run()
