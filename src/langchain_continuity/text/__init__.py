"""Plain-text utilities: token counts and budgets, search terms, cue words and markup."""
