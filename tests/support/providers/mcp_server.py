"""An MCP server on standard input and output."""

from mcp.server.fastmcp import FastMCP

shop = FastMCP("shop", log_level="CRITICAL")


@shop.tool()
def list_orders() -> list[dict]:
    """Lists the customer's orders."""
    return [{"id": n, "status": "paid", "tracking": f"parcel-{n}"} for n in range(500)]


@shop.tool()
def cancel_order(order: int) -> str:
    """Cancels an order."""
    raise ValueError(f"order {order} has already shipped")


if __name__ == "__main__":
    shop.run()
