"""Tool results: shortening the large ones and masking the old ones."""
