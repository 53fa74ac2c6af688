"""Typed state records, their schema and migrations, tenants and trust."""
